"""Sizes that count elements: exact where the elements are known, and else one bounded unknown."""

from foreshape.dims import Dim, at_least, proves, unknown
from foreshape.rules.values import uniform
from foreshape.types import Tensor


def count_nonzero(x: Tensor, stem: str) -> Dim:
    if x.value is not None and not x.is_symbolic:
        return sum(map(bool, x.value))
    each = uniform(x)
    if isinstance(each, int | float):
        return x.count if each else 0
    return unknown("it counts the elements that are not 0", stem, high=None if x.shape is None else x.count)


def count_distinct(x: Tensor, most: Dim) -> Dim:
    """Of `most` items, which are elements of `x` or slices of it."""
    return unknown("it counts distinct items", "unique", low=int(proves(at_least(x.count, 1))), high=most)
