"""Reductions, and operators that run along one axis."""

from collections.abc import Callable
from typing import Any

from foreshape.dims import Dim, choose, equal, product, require
from foreshape.errors import ShapeError
from foreshape.rules import elements
from foreshape.rules.elements import Compute
from foreshape.rules.elementwise import cast
from foreshape.rules.reduction import reduce
from foreshape.rules.scanning import running_sum
from foreshape.rules.selecting import top_k
from foreshape.rules.strides import laid
from foreshape.rules.values import filled, span_of
from foreshape.torch.dtypes import REAL_PART, dtype_or
from foreshape.torch.ops.arguments import (
    aten,
    axes_of,
    axis_of,
    fresh,
    require_float,
    require_positive,
    require_rank,
)
from foreshape.torch.ops.creation import Dtype, item
from foreshape.torch.ops.elementwise import isclose, pointwise, real
from foreshape.torch.promotion import floating, result_dtype, widened
from foreshape.types import Tensor


def _axes(x: Tensor, dims: Any) -> list[int]:
    """No axes means all."""
    return axes_of(x, [dims] if isinstance(dims, int) else dims or range(x.rank))


def reduced(x: Tensor, dtype: str, dims: Any, keep: bool, combine: Compute | None = None) -> Tensor:
    if combine is None or (x.value is None and x.span is None):
        return reduce(Tensor(dtype, x.shape), _axes(x, dims), keep)
    return reduce(cast(x, dtype), _axes(x, dims), keep, combine)


@aten("sum sum.dim_IntList nansum")
def sum_(x: Tensor, dims: Any = None, keep: bool = False, *, dtype: Dtype) -> Tensor:
    made = dtype_or(dtype, widened(x.dtype))
    return reduced(x, made, dims, keep, elements.maximum if made == "bool" else elements.add)


@aten("prod prod.dim_int")
def prod(x: Tensor, dim: int | None = None, keep: bool = False, *, dtype: Dtype) -> Tensor:
    return reduced(x, dtype_or(dtype, widened(x.dtype)), dim, keep, elements.multiply)


@aten("mean mean.dim nanmean")
def mean(x: Tensor, dims: Any = None, keep: bool = False, *, dtype: Dtype) -> Tensor:
    return reduced(x, require_float(dtype_or(dtype, x.dtype), complex_too=True), dims, keep)


def _magnitude(dtype: str) -> str:
    return REAL_PART.get(dtype) or require_float(dtype)


@aten("var.correction std.correction")
def variance(x: Tensor, dims: Any, *, keepdim: bool) -> Tensor:
    return reduced(x, _magnitude(x.dtype), dims, keepdim)


aten("var std")(lambda x, _: variance(x, None, keepdim=False))
aten("var.dim std.dim")(lambda x, dims, _, keep: variance(x, dims, keepdim=keep))


@aten("var_mean.correction std_mean.correction")
def variance_and_mean(x: Tensor, dims: Any, *, keepdim: bool) -> tuple[Tensor, Tensor]:
    return variance(x, dims, keepdim=keepdim), reduced(x, x.dtype, dims, keepdim)


@aten("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype norm.ScalarOpt_dtype")
def norm(x: Tensor, order: Any, dims: Any = None, keep: bool = False, *, dtype: Dtype = None) -> Tensor:
    _magnitude(x.dtype)
    if isinstance(order, int | float) and (order < 0 or order == float("inf")):
        _require_something(x, dims)
    return reduced(x, _magnitude(dtype_or(dtype, x.dtype)), dims, keep)


aten("logsumexp special_logsumexp")(lambda x, dims, keep: reduced(x, floating(x.dtype), dims, keep))
aten("count_nonzero count_nonzero.dim_IntList")(
    lambda x, dims: reduced(cast(x, "bool"), "int64", dims, False, elements.add)
)


def _require_something(x: Tensor, dims: Any) -> None:
    require_positive([x.dims[axis] for axis in _axes(x, dims)], "an empty axis has no extreme")


def _bind_extreme(name: str, combine: Compute) -> None:
    @aten(f"{name} a{name}")
    def extreme(x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
        _require_something(x, dims)
        return reduced(x, real(x.dtype), dims, keep, combine)

    aten(f"{name}.dim")(lambda x, dim, keep: (extreme(x, dim, keep), reduced(x, "int64", dim, keep)))


_bind_extreme("max", elements.maximum)
_bind_extreme("min", elements.minimum)


@aten("aminmax")
def aminmax(x: Tensor, *, dim: int | None, keepdim: bool) -> tuple[Tensor, ...]:
    _require_something(x, dim)
    return tuple(
        reduced(x, real(x.dtype), dim, keepdim, each) for each in (elements.minimum, elements.maximum)
    )


@aten("argmax argmin")
def arg_extreme(x: Tensor, dim: int | None, keep: bool) -> Tensor:
    _require_something(x, dim)
    if real(x.dtype) == "bool":
        raise ShapeError("it does not take bool tensors")
    return reduced(x, "int64", dim, keep)


@aten("median.dim nanmedian.dim mode")
def median(x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    _require_something(x, dim)
    return reduced(x, x.dtype, dim, keep), reduced(x, "int64", dim, keep)


aten("median nanmedian")(lambda x: Tensor(x.dtype, ()))


def _bind_logical(name: str, combine: Compute, when_empty: int) -> Callable[..., Tensor]:
    @aten(f"{name} {name}.dim {name}.dims")
    def logical(x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
        flags = cast(x, "bool")
        axes = [] if dims is not None and not isinstance(dims, int) and not dims else _axes(x, dims)
        result = reduce(flags, axes, keep, combine)
        if result.value is None and (span := span_of(flags)) and span[0] == span[1] and span[0] in (0, 1):
            count = product(x.dims[axis] for axis in axes)
            result = filled("bool", result.dims, choose(equal(count, 0), when_empty, span[0]))
        return laid(cast(result, "uint8" if x.dtype == "uint8" else "bool"), None)

    return logical


all_ = _bind_logical("all", elements.minimum, 1)
_bind_logical("any", elements.maximum, 0)
aten("_is_all_true")(all_)


@aten("equal")
def is_equal(left: Tensor, right: Tensor) -> Any:
    if left.rank != right.rank or not all(map(equal, left.dims, right.dims)):
        return False
    return item(all_(pointwise("bool", (left, right), elements.equal, result_dtype((left, right)))))


aten("allclose")(lambda *args: item(all_(isclose(*args))))


@aten("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: Dtype) -> Tensor:
    axis, x = axis_of(x, dim), laid(cast(x, dtype_or(dtype, widened(x.dtype))), None)
    return running_sum(x, axis) if x.rank else x


@aten("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: Dtype) -> Tensor:
    axis_of(x, dim)
    return Tensor(dtype_or(dtype, widened(x.dtype)), x.shape)


@aten("cummax cummin")
def cumulative_extreme(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    axis_of(x, dim)
    return x.bare, x.with_dtype("int64")


@aten("sort sort.stable")
def sort(x: Tensor, dim: int = -1, *_: bool) -> tuple[Tensor, Tensor]:
    axis_of(x, dim)
    return fresh(x, real(x.dtype)), fresh(x, "int64")


aten("argsort argsort.stable")(lambda x, dim=-1, *_: sort(x, dim)[1])


@aten("topk")
def topk(x: Tensor, k: Dim, dim: int, *_: bool) -> tuple[Tensor, Tensor]:
    found = top_k(Tensor(real(x.dtype), x.dims or (1,)), k, dim)
    return found if x.rank else (Tensor(x.dtype, ()), Tensor("int64", ()))


@aten("kthvalue")
def kthvalue(x: Tensor, k: Dim, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    topk(x, k, dim)
    require_positive([k], "k counts from 1")
    return median(x, dim, keep)


@aten("trace")
def trace(x: Tensor) -> Tensor:
    require_rank(x, 2, 2)
    return Tensor(widened(x.dtype), ())


@aten("logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    axis_of(x, dim)
    return Tensor(require_float(x.dtype, complex_too=True), x.shape)


@aten("cosine_similarity")
def cosine_similarity(left: Tensor, right: Tensor, dim: int, margin: float) -> Tensor:
    require(not margin < 0, "eps is negative")
    products = pointwise(require_float(result_dtype((left, right))), (left, right))
    return reduced(products, products.dtype, dim, False)
