"""Operators whose output sizes depend on data: one bounded unknown each."""

from typing import cast

from foreshape.dims import Dim, at_least, maximum, minimum, proves, require, unify, unknown
from foreshape.registry import op
from foreshape.rules.reshaping import transpose
from foreshape.rules.slicing import Cut, cut
from foreshape.rules.values import normalize_axis, uniform, with_size
from foreshape.types import Tensor


def _count_nonzero(x: Tensor, stem: str, most: Dim | None) -> Dim:
    if x.value is not None and not x.is_symbolic:
        return sum(map(bool, x.value))
    each = uniform(x)
    if isinstance(each, int | float):
        return x.count if each else 0
    return unknown("it counts the elements that are not 0", stem, high=most)


@op("NonZero", needs=(0,))
def nonzero(x: Tensor) -> Tensor:
    if x.shape is None:
        return Tensor("int64", (unknown("the input's rank is unknown"), _count_nonzero(x, "nonzero", None)))
    # For a scalar the spec has no rows and onnxruntime has one.
    return Tensor("int64", (max(x.rank, 1), _count_nonzero(x, "nonzero", x.count)))


@op("Compress", needs=(1,))
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    shape = (x.count,) if axis is None else x.dims
    axis = normalize_axis(axis or 0, len(shape))
    (length,) = condition.of_rank(1, "the condition")
    considered = minimum(length, shape[axis])
    if considered != length:
        condition = cut(condition, {0: Cut(0, considered)})
    return Tensor(x.dtype, with_size(shape, axis, _count_nonzero(condition, "kept", considered)))


@op("Unique", needs=(0,), optional_outputs=True)
def unique(x: Tensor, *, axis: int | None = None) -> list[Tensor]:
    shape = (x.count,) if axis is None else x.dims
    axis = normalize_axis(axis or 0, len(shape))
    total = shape[axis]
    if x.count == 0:
        count = minimum(total, 1)
    elif x.value and not x.is_symbolic:
        order = sorted(range(len(shape)), key=lambda each: each != axis)
        flat = transpose(Tensor(x.dtype, shape, x.value), order).elements
        run = len(flat) // cast(int, total)
        count = len({flat[start : start + run] for start in range(0, len(flat), run)})
    else:
        count = unknown(
            "it counts distinct items", "unique", low=1 if proves(at_least(x.count, 1)) else 0, high=total
        )
    each = Tensor("int64", (count,))
    return [Tensor(x.dtype, with_size(shape, axis, count)), each, Tensor("int64", (total,)), each]


@op("TopK", needs=(1,))
def top_k(x: Tensor, k: Tensor | int, *, axis: int) -> tuple[Tensor, Tensor]:
    axis = normalize_axis(axis, x.rank)
    count = k.item() if isinstance(k, Tensor) else k
    require(at_least(count, 0), "k is negative", count)
    require(at_least(x.dims[axis], count), "k is larger than the axis", count, x.dims[axis])
    shape = with_size(x.dims, axis, count)
    return Tensor(x.dtype, shape), Tensor("int64", shape)


@op("NonMaxSuppression", needs=(2,))
def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: Tensor | None = None, *_: Tensor | None
) -> Tensor:
    if limit is None:
        return Tensor("int64", (0, 3))
    most = None
    if boxes.shape is not None and scores.shape is not None:
        (batch, count, corners), (scored_batch, classes, scored) = (
            boxes.of_rank(3, "boxes"),
            scores.of_rank(3, "scores"),
        )
        unify(corners, 4, "a box must have four numbers")
        batch, count = (
            unify(batch, scored_batch, "batch sizes differ"),
            unify(count, scored, "numbers of boxes differ"),
        )
        if limit.value and isinstance(limit.value[0], int) and limit.value[0] < 1 << 31:
            count = minimum(count, maximum(limit.value[0], 0))
        most = batch * classes * count
    return Tensor("int64", (unknown("it counts the boxes that survive", "boxes", high=most), 3))
