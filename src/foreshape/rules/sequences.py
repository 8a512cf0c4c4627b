"""Sequences of tensors."""

from collections.abc import Collection
from functools import reduce
from typing import Final

from foreshape.dims import Dim, at_least, ceil_divide, current, equal, minimum, proves, require, unknown
from foreshape.errors import Undecided
from foreshape.rules import slicing
from foreshape.rules.reshaping import squeeze, unsqueeze
from foreshape.rules.values import normalize_axis, with_size
from foreshape.types import UNKNOWN_DTYPE, Sequence, Shape, Tensor

MAX_LISTED: Final = 256  # a longer sequence keeps only what its items share


def empty(dtype: str) -> Sequence:
    return Sequence(None, 0, dtype, items=())


def of_items(dtype: str, items: Collection[Tensor]) -> Sequence:
    summary = reduce(_including, items, Sequence(None, 0, dtype))
    listed = tuple(items) if len(items) <= MAX_LISTED else None
    return Sequence(summary.item, summary.length, summary.dtype, summary.ragged, listed)


def shared_shape(sequence: Sequence, ragged: Collection[int] = ()) -> Shape:
    """The shape of `item`, with sums on these axes too."""
    if not isinstance(sequence.item, Tensor):
        raise Undecided("the items of a sequence are unknown")
    return tuple(
        size * sequence.length if axis in ragged and axis not in sequence.ragged else size
        for axis, size in enumerate(sequence.item.dims)
    )


def _including(sequence: Sequence, x: Tensor) -> Sequence:
    """What the items share, with one more among them."""
    item, length = sequence.item, sequence.length + 1
    dtype = x.dtype if sequence.dtype == UNKNOWN_DTYPE else sequence.dtype
    if item is None:
        return Sequence(Tensor(dtype, x.shape), length, dtype)
    if not isinstance(item, Tensor) or item.shape is None or x.shape is None or item.rank != x.rank:
        return Sequence(Tensor(dtype), length, dtype)
    ragged = sequence.ragged | {
        axis for axis in range(x.rank) if not proves(equal(item.shape[axis], x.shape[axis]))
    }
    shape = [
        size + x.shape[i] if i in ragged else size for i, size in enumerate(shared_shape(sequence, ragged))
    ]
    return Sequence(Tensor(dtype, shape), length, dtype, ragged)


def _require_position(sequence: Sequence, position: Dim | None, past_end: int = 0) -> None:
    length = sequence.length
    if position is None:
        require(at_least(length + past_end, 1), "the sequence is empty")
    else:
        for within in (at_least(length - 1 + past_end, position), at_least(position, -length)):
            require(within, "the position is outside the sequence", position, length)


def insert(sequence: Sequence, x: Tensor, position: Dim | None) -> Sequence:
    """A position of None is unknown."""
    _require_position(sequence, position, past_end=1)
    if sequence.items is None or not isinstance(position, int):
        return _including(sequence, x)
    return of_items(sequence.dtype, (*sequence.items[:position], x, *sequence.items[position:]))


def erase(sequence: Sequence, position: Dim | None) -> Sequence:
    _require_position(sequence, position)
    if sequence.items is not None and isinstance(position, int):
        rest = list(sequence.items)
        del rest[position]
        return of_items(sequence.dtype, rest)
    item = sequence.item
    if sequence.ragged:
        total, gone = shared_shape(sequence), item_at(sequence, position).dims
        item = Tensor(
            sequence.dtype, [n - gone[i] if i in sequence.ragged else n for i, n in enumerate(total)]
        )
    return Sequence(item, sequence.length - 1, sequence.dtype, sequence.ragged)


def item_at(sequence: Sequence, position: Dim | None) -> Tensor:
    _require_position(sequence, position)
    if sequence.items is not None and isinstance(position, int):
        return sequence.items[position]
    if not isinstance(sequence.item, Tensor) or sequence.item.shape is None:
        return Tensor(sequence.dtype)
    shape = list(sequence.item.shape)
    for axis in sequence.ragged:
        shape[axis] = _ragged_size(sequence, shape[axis], position)
    return Tensor(sequence.dtype, shape)


def _ragged_size(sequence: Sequence, total: Dim, position: Dim | None) -> Dim:
    if sequence.chunk is not None and position is not None:
        if proves(at_least(position, 0)):
            return minimum(sequence.chunk, total - position * sequence.chunk)
        if isinstance(position, int):
            return total - (sequence.length - 1) * sequence.chunk if position == -1 else sequence.chunk
    return unknown("the items of a sequence differ in size", high=total)


def concatenate(sequence: Sequence, axis: int, new_axis: bool) -> Tensor:
    _require_position(sequence, None)
    if sequence.items:
        parts = [unsqueeze(item, [axis]) if new_axis else item for item in sequence.items]
        return slicing.concatenate(parts, axis)
    if not isinstance(sequence.item, Tensor) or sequence.item.shape is None:
        return Tensor(sequence.dtype)
    axis = normalize_axis(axis, sequence.item.rank + new_axis)
    joined = () if new_axis else (axis,)
    # Items that can be joined agree on every other axis, whether or not that was known.
    if not sequence.ragged.issubset(joined):
        current().leave_unchecked("its items must agree on every axis that is not joined")
    shape = [
        size // sequence.length if i in sequence.ragged and i not in joined else size
        for i, size in enumerate(shared_shape(sequence, joined))
    ]
    if new_axis:
        shape.insert(axis, sequence.length)
    return Tensor(sequence.dtype, shape)


def chunks(x: Tensor, axis: int, chunk: Dim, keep_axis: bool = True) -> Sequence:
    """Pieces of one size along an axis, but for a shorter last one."""
    axis = normalize_axis(axis, x.rank)
    size = x.dims[axis]
    require(at_least(chunk, 1), "the size of a chunk must be positive", chunk)
    count = ceil_divide(size, chunk)
    if isinstance(size, int) and isinstance(chunk, int) and size <= MAX_LISTED * chunk:
        pieces = slicing.split(x, axis, [min(chunk, size - start) for start in range(0, size, chunk)])
        return of_items(x.dtype, [piece if keep_axis else squeeze(piece, [axis]) for piece in pieces])
    if not proves(equal(size % chunk, 0)):
        return Sequence(Tensor(x.dtype, x.shape), count, x.dtype, frozenset({axis}), chunk=chunk)
    piece = Tensor(x.dtype, with_size(x.dims, axis, chunk))
    return Sequence(piece if keep_axis else squeeze(piece, [axis]), count, x.dtype)
