"""Dropout, and random draws into a tensor."""

from typing import Any

from foreshape.errors import ShapeError
from foreshape.rules.elementwise import require_stretches
from foreshape.torch.ops.arguments import (
    aten,
    fresh,
    require_float,
)
from foreshape.torch.ops.unary import inexact, ordered
from foreshape.types import Tensor


def _require_probability(p: Any) -> None:
    if isinstance(p, int | float) and (p < 0 or p > 1):
        raise ShapeError(f"a probability must be from 0 to 1, not {p}")


@aten("dropout feature_dropout alpha_dropout feature_alpha_dropout", random=True)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    _require_probability(p)
    if not (train and p):
        return x
    return fresh(x, x.dtype if p == 1 or 0 in x.dims else inexact(x.dtype))


@aten("native_dropout", random=True)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return fresh(x), fresh(x, "bool" if 0 not in x.dims else x.dtype)


def _drawn(x: Tensor) -> Tensor:
    """`x` overwritten with random numbers."""
    return Tensor(x.dtype, x.shape, strides=x.strides)


@aten("uniform_", random=True)
def uniform_(x: Tensor, low: float, high: float) -> Tensor:
    if low > high:
        raise ShapeError(f"the range from {low} to {high} is empty")
    inexact(x.dtype)
    return _drawn(x)


@aten("normal_", random=True)
def normal_(x: Tensor, mean: float, deviation: float) -> Tensor:
    if deviation < 0:
        raise ShapeError(f"a standard deviation cannot be {deviation}")
    inexact(x.dtype)
    return _drawn(x)


@aten("exponential_", random=True)
def exponential_(x: Tensor, rate: float) -> Tensor:
    if rate <= 0:
        raise ShapeError(f"a rate or a spread cannot be {rate}")
    require_float(x.dtype)
    return _drawn(x)


@aten("geometric_", random=True)
def geometric_(x: Tensor, p: float) -> Tensor:
    if not 0 < p < 1:
        raise ShapeError(f"the probability must lie between 0 and 1, and is {p}")
    ordered(x.dtype)
    return _drawn(x)


@aten("bernoulli_.float bernoulli_.Tensor", random=True)
def bernoulli_(x: Tensor, p: Any) -> Tensor:
    _require_probability(p)
    if type(p) is Tensor:
        require_stretches(p.dims, x.dims, "the probabilities")
    return _drawn(x)


aten("cauchy_ log_normal_", random=True)(lambda x, _, spread: exponential_(x, spread))
aten("random_ random_.from random_.to", random=True)(lambda x, *_: _drawn(x))
aten("bernoulli bernoulli.p poisson", random=True)(lambda x, *_: x.bare)
