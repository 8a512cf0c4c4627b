"""The axis maps, linearity and local rules of ONNX's operators."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final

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
from foreshape.onnx.ops.arguments import Ints, numbers
from foreshape.onnx.ops.elementwise import ARITHMETIC, COMPARISONS, UNARY, UNARY_ON_VALUES
from foreshape.onnx.ops.reduction import REDUCTIONS
from foreshape.onnx.sharding import fused
from foreshape.registry import Operator
from foreshape.rules import axis_maps as maps
from foreshape.rules.axis_maps import Results
from foreshape.rules.contraction import einsum_axes
from foreshape.rules.reshaping import transpose_axes
from foreshape.types import FLOATS, Shape, Tensor

Listed = Tensor | Ints | None


def record_of(call: Call) -> Operator | None:
    return _record(call.operator)


@lru_cache(1024)
def _record(operator: Operator | None) -> Operator | None:
    return operator and completed(operator, TABLE.get(operator.name))


def _if_float(x: Tensor, *_: Any) -> Groups:
    return FIRST if x.dtype in FLOATS else ()


def _dropout(x: Tensor, _: Any = None, training: Tensor | None = None, *, results: Results) -> AxisMap | None:
    return maps.aligned([x], results) if training is None or training.value == (0,) else None


def _along(x: Tensor, *_: Any, axis: int = -1, results: Results) -> AxisMap:
    return maps.aligned([x], results, [axis])


def _from_axis(x: Tensor, *others: Tensor | None, axis: int = -1, results: Results) -> AxisMap:
    """Before opset 13, Softmax too runs over all the axes from its own on."""
    return maps.aligned([x, *others], results, range(axis % x.rank, x.rank))


def _cumulative(x: Tensor, axis: Tensor, *, results: Results) -> AxisMap:
    return maps.aligned([x], results, numbers(axis))


def _transpose(x: Tensor, *, perm: Ints = ()) -> AxisMap:
    return transpose_axes(tuple(perm or range(x.rank)[::-1]))


def _concat(*parts: Tensor, axis: int, results: Results) -> AxisMap:
    return maps.joined(parts, axis, results)


def _split(x: Tensor, *_: Any, axis: int = 0, results: Results) -> AxisMap:
    return maps.parted(x, axis, results)


def _slice(
    x: Tensor, starts: Listed, ends: Listed, axes: Listed = None, steps: Listed = None, *, results: Results
) -> AxisMap:
    listed = numbers(axes) or range(x.rank)
    strided = [axis for axis, step in zip(listed, numbers(steps)) if step != 1]
    return maps.aligned([x], results, [*strided, *maps.resized_axes(x, results[0])])


def _pad(x: Tensor, pads: Listed, _: Any = None, axes: Listed = None, *, results: Results) -> AxisMap:
    amounts: Sequence[Any] = pads.elements if isinstance(pads, Tensor) else pads or ()
    sides = zip(numbers(axes) or range(x.rank), amounts, amounts[len(amounts) // 2 :])
    return maps.aligned([x], results, [axis for axis, before, after in sides if before != 0 or after != 0])


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> AxisMap:
    return maps.taken(x, axis, indices)


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0, results: Results) -> AxisMap:
    return maps.taken_along(x, axis, indices, results)


def _reduction(is_sum: bool) -> Any:
    def axes_of(
        x: Tensor, axes: Listed = None, *, noop_with_empty_axes: int = 0, results: Results
    ) -> AxisMap:
        listed = numbers(axes) or (() if noop_with_empty_axes else range(x.rank))
        return maps.reduced(x, listed, results, is_sum=is_sum)

    return axes_of


def _arg_extreme(x: Tensor, *, axis: int = 0, results: Results) -> AxisMap:
    return maps.reduced(x, [axis], results)


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int = 0, transB: int = 0
) -> AxisMap | None:
    return (
        maps.with_addend(maps.matrix_product(a, b, transposed=(transA, transB)), c) if a.rank == 2 else None
    )


def _einsum(*operands: Tensor, equation: str) -> AxisMap:
    return einsum_axes(equation, *[each.rank for each in operands])


def _convolution(is_transposed: bool) -> Any:
    def axes_of(x: Tensor, _: Tensor, bias: Tensor | None = None, *, group: int = 1) -> AxisMap:
        return maps.convolved(x, bias, group, is_transposed=is_transposed)

    return axes_of


def _pool(x: Tensor, *_: Any, results: Results) -> AxisMap | None:
    """MaxPool's indices count over the whole tensor."""
    return maps.leading(x, results, 2) if len(results) == 1 else None


def _batch_norm(x: Tensor, *parameters: Tensor, training_mode: int = 0, results: Results) -> AxisMap | None:
    is_plain = not training_mode and all(each.rank == 1 for each in parameters)
    return maps.per_channel(x, *parameters, results=results) if is_plain else None


def _resize(
    x: Tensor, _: Any = None, scales: Tensor | None = None, sizes: Tensor | None = None, *, axes: Ints = (),
    coordinate_transformation_mode: str = "", keep_aspect_ratio_policy: str = "stretch", results: Results,
) -> AxisMap | None:  # fmt: skip
    """It must leave the batch and the channels as they are."""
    if (
        axes
        or coordinate_transformation_mode == "tf_crop_and_resize"
        or keep_aspect_ratio_policy != "stretch"
    ):
        return None
    is_kept = x.dims[:2] == results[0].dims[:2] if sizes else scales and scales.elements[:2] == (1, 1)
    return maps.leading(x, results, 2) if is_kept else None


def _quantized(x: Tensor, *parameters: Tensor | None, axis: int = 1, block_size: int = 0) -> AxisMap | None:
    """The scale and the zero point have one item, or one for each place along the axis."""
    if block_size or any(each and each.rank > 1 for each in parameters):
        return None
    terms = [((),) * each.rank if each.count == 1 else (axis % x.rank,) for each in parameters if each]
    return AxisMap((maps.own_axes(x), *terms), (maps.own_axes(x),))


def _squeeze(x: Tensor, axes: Listed = None, *, results: Results) -> AxisMap | None:
    """Without axes, it would drop those that are 1 on a piece too."""
    return maps.reshaped(x, results=results) if numbers(axes) else None


def _listing(sizes: Shape) -> Tensor:
    return Tensor("int64", [len(sizes)], sizes)


def _to_piece(*_: Any, pieces: Sequence[Shape]) -> dict[int | str, Any]:
    return {1: _listing(pieces[0])}


def _reshape_to_piece(*_: Any, pieces: Sequence[Shape]) -> dict[int | str, Any]:
    return {1: _listing(pieces[0]), "allowzero": 1}


def _resize_to_piece(*inputs: Tensor | None, pieces: Sequence[Shape]) -> dict[int | str, Any]:
    return {3: _listing(pieces[0])} if any(inputs[3:]) else {}


def _split_piece(
    x: Tensor, split: Listed = None, *, axis: int = 0, pieces: Sequence[Shape]
) -> dict[int | str, Any]:
    lengths = tuple([each[axis] for each in pieces])
    return {1: _listing(lengths)} if isinstance(split, Tensor) else {"split": lengths} if split else {}


_ELEMENTWISE: Final = [*UNARY, *UNARY_ON_VALUES, *ARITHMETIC, *COMPARISONS]

TABLE: Final = table_of(
    (" ".join(_ELEMENTWISE) + " IsNaN IsInf Mod Pow PRelu", maps.elementwise),
    ("Add Sub Sum Mean Neg Identity", maps.elementwise, ALL),
    ("Mul", maps.elementwise, EITHER),
    ("Div", maps.elementwise, _if_float),
    ("Where", maps.elementwise, [(1, 2)]),
    ("Clip", maps.of_first),
    ("Cast", maps.of_first, FIRST),
    ("CastLike", maps.of_first_like_second, FIRST),
    ("Dropout", _dropout),
    ("Shape Size", maps.of_shape_alone),
    ("Reshape", maps.reshaped, FIRST, _reshape_to_piece),
    ("Flatten Unsqueeze", maps.reshaped, FIRST),
    ("Squeeze", _squeeze, FIRST),
    ("Transpose", _transpose, FIRST),
    ("Expand", maps.of_first, FIRST, _to_piece),
    ("Tile", maps.tiled, FIRST),
    ("Concat", _concat, ALL),
    ("Split", _split, FIRST, _split_piece),
    ("Slice", _slice, FIRST),
    ("Pad", _pad),
    ("Trilu", maps.of_matrices, FIRST),
    ("Gather", _gather, FIRST),
    ("GatherElements", _gather_elements, FIRST),
    (" ".join(REDUCTIONS), _reduction(is_sum=False)),
    ("ReduceSum", _reduction(is_sum=True), FIRST),
    ("ReduceMean", _reduction(is_sum=False), _if_float),
    ("ArgMax ArgMin", _arg_extreme),
    ("CumSum", _cumulative, FIRST),
    ("TopK LpNormalization", _along),
    ("Softmax LogSoftmax Hardmax", _from_axis),
    ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _from_axis),
    ("BatchNormalization", _batch_norm),
    ("InstanceNormalization GroupNormalization LRN DepthToSpace SpaceToDepth", maps.per_item),
    ("MatMul", maps.matrix_product, EITHER),
    ("Gemm", _gemm, BIASED),
    ("Einsum", _einsum, each_input),
    ("Conv", _convolution(is_transposed=False), BIASED),
    ("ConvTranspose", _convolution(is_transposed=True), BIASED),
    ("MaxPool LpPool GlobalMaxPool GlobalLpPool", _pool),
    ("AveragePool GlobalAveragePool", _pool, FIRST),
    ("Resize", _resize, (), _resize_to_piece),
    ("QuantizeLinear DequantizeLinear", _quantized),
    *fused.ROWS,
)
