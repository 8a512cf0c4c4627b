"""Many attributes became inputs in a later opset. These read either."""

from typing import TypeAlias

from foreshape.dims import Dim
from foreshape.errors import Undecided
from foreshape.types import UNKNOWN_DTYPE, Tensor

Ints: TypeAlias = tuple[int, ...]


def sizes(argument: Tensor | Ints | None) -> tuple[Dim, ...]:
    return argument.elements if isinstance(argument, Tensor) else argument or ()


def numbers(argument: Tensor | Ints | None) -> Ints:
    """For axes and the like, of which a formula is no use."""
    if not isinstance(argument, Tensor):
        return argument or ()
    if argument.is_symbolic:
        raise Undecided("an input must be a fixed number, and is not")
    return argument.elements


def is_known(argument: Tensor | Ints | None) -> bool:
    """Whether `numbers` would succeed."""
    return not isinstance(argument, Tensor) or (argument.value is not None and not argument.is_symbolic)


def common_dtype(*tensors: Tensor) -> str:
    for tensor in tensors:
        if tensor.dtype != UNKNOWN_DTYPE:
            return tensor.dtype
    return UNKNOWN_DTYPE
