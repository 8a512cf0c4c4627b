"""The one type that covers two: for the branches of an If, or the state of a loop before and after a turn."""

from collections.abc import Callable
from typing import NamedTuple

from foreshape.dims import Dim
from foreshape.rules.sequences import shared_shape
from foreshape.types import ANYTHING, INTEGER_RANGES, UNKNOWN_DTYPE, Map, Optional, Sequence, Tensor, Type


class Joiner(NamedTuple):
    """The caller says what covers two sizes, and two integer elements (None for nothing)."""

    size: Callable[[Dim, Dim], Dim]
    element: Callable[[Dim, Dim], Dim | None]

    def join(self, left: Type, right: Type) -> Type:
        if isinstance(left, Tensor) and isinstance(right, Tensor):
            return self._tensors(left, right)
        if isinstance(left, Sequence) and isinstance(right, Sequence):
            return self._sequences(left, right)
        if isinstance(left, Map) and isinstance(right, Map):
            return Map(left.key, self.join(left.content, right.content))
        if isinstance(left, Optional) or isinstance(right, Optional):
            first, second = (
                side if isinstance(side, Optional) else Optional(side, True) for side in (left, right)
            )
            present = first.present if first.present == second.present else None
            if (first.present is False) != (second.present is False):
                return Optional((second if first.present is False else first).content, present)
            return Optional(self.join(first.content, second.content), present)
        return ANYTHING

    def _tensors(self, left: Tensor, right: Tensor) -> Tensor:
        dtype = right.dtype if left.dtype == UNKNOWN_DTYPE else left.dtype
        if left.shape is None or right.shape is None or left.rank != right.rank:
            counts = [side.unranked_count if side.shape is None else side.count for side in (left, right)]
            return Tensor(dtype, unranked_count=counts[0] if counts[0] == counts[1] else None)
        shape = tuple(map(self.size, left.shape, right.shape))
        if left.value is None or right.value is None or not left.shape == right.shape == shape:
            return Tensor(dtype, shape, span=left.span if left.span == right.span else None)
        if dtype not in INTEGER_RANGES and dtype != "bool":
            return Tensor(dtype, shape, left.value if left.value == right.value else None)
        value = [each for each in map(self.element, left.value, right.value) if each is not None]
        return Tensor(dtype, shape, value if len(value) == len(left.value) else None)

    def _sequences(self, left: Sequence, right: Sequence) -> Sequence:
        dtype = right.dtype if left.dtype == UNKNOWN_DTYPE else left.dtype
        length, ragged = self.size(left.length, right.length), left.ragged | right.ragged
        if left == right and length == left.length:
            return left
        first, second = left.item, right.item
        if first is None and second is None:
            return Sequence(None, length, dtype)
        model = first or second
        if not isinstance(model, Tensor):
            return Sequence(self.join(first, second) if first and second else model, length, dtype)
        known = [getattr(item, "shape", None) for item in (first, second) if item]
        if model.shape is None or any(shape is None or len(shape) != model.rank for shape in known):
            return Sequence(Tensor(dtype), length, dtype)
        # A sequence of no items fits any shape, and its sums are 0.
        none = [0 if axis in ragged else size for axis, size in enumerate(model.shape)]
        shapes = [shared_shape(side, ragged) if side.item else none for side in (left, right)]
        return Sequence(Tensor(dtype, map(self.size, *shapes)), length, dtype, ragged)
