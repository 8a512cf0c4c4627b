"""Reductions, and operators that run along one axis."""

from foreshape.dims import unknown
from foreshape.errors import Undecided
from foreshape.onnx.ops.arguments import Ints, is_known, numbers
from foreshape.registry import op
from foreshape.rules import elements
from foreshape.rules.elements import Compute
from foreshape.rules.reduction import reduce
from foreshape.rules.values import normalize_axis
from foreshape.types import Tensor

REDUCTIONS: dict[str, Compute | None] = {
    "ReduceSum": elements.add,
    "ReduceProd": elements.multiply,
    "ReduceMin": elements.minimum,
    "ReduceMax": elements.maximum,
    **dict.fromkeys(
        ("ReduceMean", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
    ),
}


def _bind_reduction(name: str, combine: Compute | None) -> None:
    @op(name, needs=(1,), carries=combine is not None)
    def reduction(
        x: Tensor, axes: Tensor | Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not is_known(axes):
            if not keepdims:
                raise Undecided("the axes are data")
            cause = "the axes to reduce are data"
            return Tensor(x.dtype, [1 if size == 1 else unknown(cause) for size in x.dims])
        listed = numbers(axes)
        if not listed and noop_with_empty_axes:
            return x.bare
        return reduce(x, listed or None, bool(keepdims), combine)


for _name, _combine in REDUCTIONS.items():
    _bind_reduction(_name, _combine)


@op("ArgMax", "ArgMin")
def arg_extreme(x: Tensor, *, axis: int, keepdims: int) -> Tensor:
    return reduce(x.with_dtype("int64"), [axis], bool(keepdims))


@op("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
def along_axis(x: Tensor, *, axis: int) -> Tensor:
    if x.shape is not None:
        normalize_axis(axis, x.rank)
    return x.bare


@op("CumSum", "CumProd")
def cumulative(x: Tensor, axis: Tensor) -> Tensor:
    return along_axis(x, axis=axis.item()) if is_known(axis) else x.bare
