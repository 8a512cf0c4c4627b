"""Operators that choose elements by their order."""

from foreshape.dims import Dim, at_least, require
from foreshape.rules.values import normalize_axis, with_size
from foreshape.types import Tensor


def top_k(x: Tensor, count: Dim, axis: int) -> tuple[Tensor, Tensor]:
    """The elements, and their indices."""
    axis = normalize_axis(axis, x.rank)
    require(at_least(count, 0), "k is negative", count)
    require(at_least(x.dims[axis], count), "k is larger than the axis", count, x.dims[axis])
    shape = with_size(x.dims, axis, count)
    return Tensor(x.dtype, shape), Tensor("int64", shape)
