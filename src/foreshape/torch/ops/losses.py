"""Loss functions, and their gradients."""

from typing import Any, Final

from foreshape.errors import ShapeError
from foreshape.rules.elementwise import require_stretches
from foreshape.torch.ops.arguments import (
    aten,
    fresh,
    require_dtype,
    require_float,
    require_rank,
    require_shape,
    same_dtype,
)
from foreshape.torch.ops.elementwise import pointwise
from foreshape.torch.promotion import result_dtype
from foreshape.types import FLOATS, Tensor

_NO_REDUCTION: Final = 0


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NO_REDUCTION else Tensor(losses.dtype, ())


@aten("mse_loss smooth_l1_loss huber_loss soft_margin_loss kl_div l1_loss")
def distance(x: Tensor, target: Tensor, reduction: int, *margin: float) -> Tensor:
    if margin and margin[0] < 0:
        raise ShapeError(f"the margin cannot be {margin[0]}")
    return _reduced(pointwise(require_float(result_dtype((x, target))), (x, target)), reduction)


@aten("binary_cross_entropy binary_cross_entropy_with_logits")
def binary_cross_entropy(x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    *weights, reduction = rest
    for each in (target, *filter(None, weights)):
        require_stretches(each.dims, x.dims, "a target or weight")
    return _reduced(
        fresh(target, require_float(target.dtype)) if target.shape == x.shape else x.bare, reduction
    )


@aten("nll_loss nll_loss2d nll_loss_nd")
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *_: Any) -> Tensor:
    require_rank(x, 1)
    require_dtype(target, ("int64", "uint8"), "the target")
    shape = (x.dims[0], *x.dims[2:]) if x.rank > 1 else ()
    if shape or target.shape != (1,):
        require_shape(target, shape, "the target")
    if weight is not None:
        require_shape(weight, (x.dims[x.rank > 1],), "the weight")
    return _reduced(Tensor(require_float(same_dtype(x, weight)), shape), reduction)


aten("nll_loss_forward nll_loss2d_forward")(lambda x, *rest: (nll_loss(x, *rest), Tensor(x.dtype, ())))


@aten("cross_entropy_loss")
def cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *_: Any) -> Tensor:
    if target.dtype not in FLOATS:
        return nll_loss(x, target, weight, reduction)
    require_rank(x, 1)
    require_shape(target, x.dims, "the target")
    dtype = result_dtype(filter(None, (x, target, weight)))
    classes = Tensor("int64", (x.dims[0], *x.dims[2:]) if x.rank > 1 else ())
    return nll_loss(x.with_dtype(dtype), classes, weight and weight.with_dtype(dtype), reduction)


@aten(
    "nll_loss_backward nll_loss2d_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward "
    "soft_margin_loss_backward binary_cross_entropy_backward"
)
def loss_backward(grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.bare
