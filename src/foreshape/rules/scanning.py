"""Operators that run along an axis and keep the shape."""

from math import prod
from typing import Any

from foreshape.rules import elements
from foreshape.rules.values import computed, uniform
from foreshape.types import Tensor


def running_sum(x: Tensor, axis: int) -> Tensor:
    if x.dtype not in ("int32", "int64"):  # a float sum depends on its order
        return x.bare
    if x.value is not None:
        sizes: Any = x.dims
        step, totals = prod(sizes[axis + 1 :]), list(x.value)
        for i in range(len(totals)):
            if i // step % sizes[axis]:
                totals[i] += totals[i - step]
        return computed(x.dtype, sizes, totals)
    each = uniform(x)
    if not isinstance(each, int) or each < 0:
        return x.bare
    last = elements.fit(each * x.dims[axis], x.dtype)
    return Tensor(x.dtype, x.shape, span=None if last is None else (each, last))
