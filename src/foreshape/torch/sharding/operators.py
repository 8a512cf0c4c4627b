"""The axis maps, linearity and local rules of ATen's operators."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final

import torch

from foreshape.analyses.sharding.parts import (
    ALL,
    BIASED,
    EITHER,
    FIRST,
    Groups,
    completed,
    each_input,
    table_of,
)
from foreshape.axes import AxisMap
from foreshape.graph import Call
from foreshape.registry import Operator
from foreshape.rules import axis_maps as maps
from foreshape.rules.axis_maps import Results
from foreshape.rules.contraction import einsum_axes
from foreshape.rules.reshaping import transpose_axes
from foreshape.torch.calls import AtenCall
from foreshape.types import Shape, Tensor

Ints = Sequence[int]
Pieces = Sequence[Shape]


def record_of(call: Call) -> Operator | None:
    return _record(call.operator, call.overload) if isinstance(call, AtenCall) else call.operator


@lru_cache(4096)
def _record(operator: Operator | None, overload: Any) -> Operator | None:
    """A form that works in place shards as the plain one does. One that fills an `out` is not split."""
    if overload.namespace != "aten" or any(each.is_out for each in overload._schema.arguments):
        return operator
    name = overload._opname if overload._opname.endswith("__") else overload._opname.removesuffix("_")
    parts = TABLE.get(f"{name}.{overload._overloadname}".removesuffix(".default"))
    is_plain = torch.Tag.pointwise in overload.tags and torch.Tag.nondeterministic_seeded not in overload.tags
    return completed(operator, parts or ({"axes": maps.elementwise} if is_plain else None))


def _if_tensors(groups: Groups, *positions: int) -> Any:
    """A plain number is no partial sum, and takes no place among the inputs."""
    return lambda *args: groups if all(isinstance(args[each], Tensor) for each in positions) else ()


def _along(position: int) -> Any:
    """For an operator that works across the axis, or the axes, given at this position."""

    def axes_of(*args: Any, results: Results) -> AxisMap:
        dims = args[position]
        return maps.aligned(
            args[:1], results, [dims] if isinstance(dims, int) else dims or range(args[0].rank)
        )

    return axes_of


def _reduction(position: int = 1, *, is_sum: bool = False) -> Any:
    def axes_of(*args: Any, results: Results) -> AxisMap:
        x, dims = args[0], args[position] if position < len(args) else None
        return maps.reduced(
            x, [dims] if isinstance(dims, int) else dims or range(x.rank), results, is_sum=is_sum
        )

    return axes_of


def _dropout(x: Tensor, p: float, train: bool, *, results: Results) -> AxisMap | None:
    return None if train and p else maps.aligned([x], results)


def _squeeze(x: Tensor, dims: int | Ints, *, results: Results) -> AxisMap | None:
    """An axis that it keeps for not being 1 could be 1 on a piece."""
    count = 1 if isinstance(dims, int) else len(dims)
    return maps.reshaped(x, results=results) if results[0].rank == x.rank - count else None


def _permute(x: Tensor, dims: Ints) -> AxisMap:
    return transpose_axes(tuple([dim % x.rank for dim in dims]))


def _transpose(x: Tensor, first: int = 0, second: int = -1) -> AxisMap:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return transpose_axes(tuple(order))


def _like_second(axes_of: Any) -> Any:
    def unread(x: Tensor, _: Tensor, *, results: Results) -> AxisMap | None:
        found: AxisMap | None = axes_of(x, results=results)
        return found and found._replace(unread=frozenset([1]))

    return unread


def _cat(parts: Results, dim: int, *, results: Results) -> AxisMap:
    return maps.joined(parts, dim, results)


def _stack(parts: Results, dim: int, *, results: Results) -> AxisMap:
    return maps.stacked(parts, dim, results[0])


def _split(x: Tensor, _: Any, dim: int, *, results: Results) -> AxisMap | None:
    return maps.parted(x, dim, results) if results else None


def _slice(x: Tensor, dim: int, start: Any, end: Any, step: int, *, results: Results) -> AxisMap:
    return maps.aligned([x], results, maps.resized_axes(x, results[0]) if step == 1 else [dim])


def _select(x: Tensor, dim: int, *_: Any, results: Results) -> AxisMap | None:
    return maps.reduced(x, [dim], results) if results else None


def _pad(x: Tensor, pads: Sequence[Any], *_: Any, results: Results) -> AxisMap:
    return maps.aligned([x], results, [-1 - i // 2 for i, amount in enumerate(pads) if amount != 0])


def _repeat(x: Tensor, *_: Any, results: Results) -> AxisMap | None:
    return maps.tiled(x, results=results) if x.rank == results[0].rank else None


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> AxisMap:
    return maps.taken(weight, 0, indices)


def _index_select(x: Tensor, dim: int, index: Tensor) -> AxisMap | None:
    return maps.taken(x, dim, index) if x.rank and index.rank else None


def _gather(x: Tensor, dim: int, index: Tensor, *, results: Results) -> AxisMap | None:
    return maps.taken_along(x, dim, index, results) if x.rank == index.rank else None


def _add_product(addend: Tensor, left: Tensor, right: Tensor) -> AxisMap:
    return maps.with_addend(maps.matrix_product(left, right), addend, position=0)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> AxisMap:
    return maps.with_addend(maps.matrix_product(x, weight, transposed=(0, 1)), bias)


def _einsum(equation: str, operands: Results) -> AxisMap:
    return einsum_axes(equation, *[each.rank for each in operands])


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> AxisMap | None:
    """The composite forms end in the groups, and the general one has `transposed` too."""
    is_transposed = len(options) > 4 and options[3]
    return (
        maps.convolved(x, bias, options[-1], is_transposed=is_transposed) if x.rank == weight.rank else None
    )


def _planes(count: int) -> Any:
    """For an operator that works across the last axes."""
    return lambda x, *_, results: maps.leading(x, results, x.rank - count)


def _layer_norm(x: Tensor, shape: Sequence[Any], *parameters: Any, results: Results) -> AxisMap:
    return maps.aligned([x, *parameters], results, range(-len(shape), 0))


def _batch_norm(x: Tensor, *args: Any, results: Results) -> AxisMap | None:
    return None if args[4] is True else maps.per_channel(x, *args, results=results)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, *_: Any, results: Results
) -> AxisMap | None:
    return None if dropout else maps.attended(q, k, v, mask, results)


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, *_: Any, attn_mask: Tensor | None, results: Results
) -> AxisMap | None:
    return _attention(q, k, v, attn_mask, dropout, results=results)


def _to_piece(*_: Any, pieces: Pieces) -> dict[int, Any]:
    return {1: pieces[0]}


def _like_piece(x: Tensor, other: Tensor, *, pieces: Pieces) -> dict[int, Any]:
    return {1: Tensor(other.dtype, pieces[0])}


def _unflatten_piece(x: Tensor, dim: int, sizes: Sequence[Any], *, pieces: Pieces) -> dict[int, Any]:
    return {2: pieces[0][dim % x.rank :][: len(sizes)]}


def _split_piece(x: Tensor, sizes: Any, dim: int, *, pieces: Pieces) -> dict[int, Any]:
    return {1: [each[dim] for each in pieces] if isinstance(sizes, list | tuple) else pieces[0][dim]}


def _for_dimensions(pattern: str, *counts: int) -> list[tuple[Any, ...]]:
    return [(pattern.replace("#", str(count)), _planes(count)) for count in counts]


TABLE: Final = table_of(
    ("add.Tensor sub.Tensor", maps.elementwise, _if_tensors(ALL, 0, 1)),
    ("mul.Tensor mul.Scalar", maps.elementwise, EITHER),
    ("div.Tensor div.Scalar", maps.elementwise, _if_tensors(FIRST, 0)),
    ("where.self", maps.elementwise, _if_tensors([(1, 2)], 1, 2)),
    ("neg clone contiguous alias detach _to_copy to.dtype to.device to.dtype_layout", maps.of_first, FIRST),
    ("gelu hardswish hardtanh leaky_relu softplus mish elu __and__.Tensor __or__.Tensor", maps.elementwise),
    (
        "masked_fill.Scalar masked_fill.Tensor where.ScalarOther where.ScalarSelf where.Scalar",
        maps.elementwise,
    ),
    ("type_as", _like_second(maps.of_first), FIRST),
    ("dropout", _dropout, FIRST),
    ("sym_size.int sym_numel new_zeros new_ones new_full new_empty", maps.of_shape_alone),
    ("zeros_like ones_like full_like empty_like", maps.of_shape_alone),
    ("view _unsafe_view reshape", maps.reshaped, FIRST, _to_piece),
    ("view_as reshape_as", _like_second(maps.reshaped), FIRST, _like_piece),
    ("flatten.using_ints unsqueeze", maps.reshaped, FIRST),
    ("unflatten.int", maps.reshaped, FIRST, _unflatten_piece),
    ("squeeze.dim squeeze.dims", _squeeze, FIRST),
    ("permute", _permute, FIRST),
    ("transpose.int t", _transpose, FIRST),
    ("expand", maps.of_first, FIRST, _to_piece),
    ("expand_as", _like_second(maps.of_first), FIRST, _like_piece),
    ("repeat", _repeat, FIRST),
    ("cat", _cat, ALL),
    ("stack", _stack, ALL),
    ("split.Tensor split_with_sizes", _split, FIRST, _split_piece),
    ("chunk", _split, FIRST),
    ("slice.Tensor", _slice, FIRST),
    ("select.int unbind.int", _select, FIRST),
    ("narrow flip cumsum", _along(1), FIRST),
    ("roll", _along(2), FIRST),
    ("constant_pad_nd pad", _pad),
    ("tril triu", maps.of_matrices, FIRST),
    ("embedding", _embedding, FIRST),
    ("index_select", _index_select, FIRST),
    ("gather", _gather, FIRST),
    ("sum sum.dim_IntList", _reduction(is_sum=True), FIRST),
    ("mean mean.dim", _reduction(), FIRST),
    ("amax amin max.dim min.dim argmax argmin any.dim all.dim logsumexp prod.dim_int", _reduction()),
    ("var.correction std.correction var_mean.correction", _reduction()),
    ("linalg_vector_norm", _reduction(2)),
    ("_softmax _log_softmax _safe_softmax softmax.int log_softmax.int glu sort", _along(1)),
    ("topk", _along(2)),
    ("native_layer_norm layer_norm rms_norm _fused_rms_norm", _layer_norm),
    ("native_batch_norm batch_norm _native_batch_norm_legit_no_training", _batch_norm),
    ("group_norm", maps.per_item),
    ("native_group_norm", maps.per_item, (), lambda *_, pieces: {3: pieces[0][0]}),
    ("mm bmm mv dot matmul", maps.matrix_product, EITHER),
    ("addmm baddbmm", _add_product, [(0, 1), (0, 2)]),
    ("linear", _linear, BIASED),
    ("einsum", _einsum, lambda _, operands: each_input(*operands)),
    ("convolution conv1d conv2d conv3d", _convolution, BIASED),
    ("scaled_dot_product_attention", _attention),
    ("_scaled_dot_product_flash_attention_for_cpu", _flash_attention),
    *_for_dimensions("max_pool#d max_pool#d_with_indices avg_pool#d adaptive_avg_pool#d", 1, 2, 3),
    *_for_dimensions("_adaptive_avg_pool#d upsample_nearest#d upsample_nearest#d.vec", 2, 3),
    *_for_dimensions("upsample_bilinear#d upsample_bilinear#d.vec", 2),
)
