"""The elements that a type holds. A graph keeps a Python number as the one element of a tensor of no axes."""

from typing import Any, Final

from foreshape.dims import Expr, unequal
from foreshape.torch.promotion import as_tensor, dtype_of_number
from foreshape.types import FLOATS, Tensor

SOME_FLOAT: Final = float("nan")  # a float of unknown value: no rule carries a NaN


def boxed(number: Any) -> Tensor:
    dtype = dtype_of_number(number)
    return as_tensor(number, "float64" if dtype in FLOATS else dtype)


def unboxed(x: Any) -> Any:
    """Raises Undecided for an integer or a bool of unknown value."""
    if x.value is None and x.dtype in FLOATS:
        return SOME_FLOAT
    return number_of(x.item(), x.dtype)


def number_of(element: Any, dtype: str) -> Any:
    """An element as Python would have it."""
    return unequal(element, 0) if dtype == "bool" and isinstance(element, int | Expr) else element


def without_elements(held: Tensor) -> Tensor:
    if held.value is None and held.span is None:
        return held
    return Tensor(held.dtype, held.shape, strides=held.strides, device=held.device)
