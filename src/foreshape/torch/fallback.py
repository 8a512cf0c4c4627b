"""For an operator with no rule, ask its own meta kernel."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from foreshape.dims import Dim, Expr, assume, bounds, substitute, unknown
from foreshape.errors import ShapeError, Undecided
from foreshape.rules.strides import laid, strides_of
from foreshape.torch.dtypes import DTYPE_OF, TORCH_DTYPE_OF
from foreshape.torch.signatures import signature_of
from foreshape.types import Tensor

_SAMPLE = 64


class NoRule(Undecided):
    """An operator has no rule, and its meta kernel cannot stand in."""


def ask_meta_kernel(overload: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With symbolic sizes the kernel sees a sample, which gives dtypes and ranks; the sizes are unknowns."""
    name = signature_of(overload).name
    sampled: list[Expr] = []

    def number(size: Dim) -> Any:
        if isinstance(size, int):
            return size
        sampled.append(size)
        return substitute(size, {each.name: _sample(each.expr) for each in size.symbols})

    def to_meta(given: Any) -> Any:
        if type(given) is Tensor:
            shape, strides = [*map(number, given.dims)], [*map(number, strides_of(given))]
            return torch.empty_strided(shape, strides, dtype=TORCH_DTYPE_OF[given.dtype], device="meta")
        if type(given) in (list, tuple):
            return [to_meta(each) for each in given]
        return number(given) if type(given) is Expr else given

    def from_meta(found: Any) -> Any:
        if isinstance(found, list | tuple):
            return (list if isinstance(found, list) else tuple)(map(from_meta, found))
        if not isinstance(found, torch.Tensor):
            if sampled and found is not None:
                raise NoRule(f"{name} has no rule, and its result may depend on a symbolic size")
            return found
        if found.dtype not in DTYPE_OF or found.layout != torch.strided:
            raise NoRule(f"{name} has no rule, and makes a tensor of {found.dtype}, {found.layout}")
        if not sampled:
            return laid(Tensor(DTYPE_OF[found.dtype], found.shape), found.stride())
        assume(f"{name} has no rule, and gives the same ranks and dtypes at all sizes")
        return Tensor(DTYPE_OF[found.dtype], [unknown(f"{name} has no rule") for _ in found.shape])

    with _disable_current_modes(), torch._C._DisableAutocast():
        keywords = {key: torch.device("meta") if key == "device" else to_meta(v) for key, v in kwargs.items()}
        try:
            found = overload(*map(to_meta, args), **keywords)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            if sampled or _is_beyond_meta(error):
                raise NoRule(f"{name} has no rule, and its meta kernel gives no answer: {reason}") from None
            raise ShapeError(reason) from None
        return from_meta(found)


def _sample(size: Expr) -> int:
    low, high = bounds(size)
    return int(min(max(_SAMPLE, low), high))


def _is_beyond_meta(error: Exception) -> bool:
    """Whether it is the lack of data or of a kernel that stopped it, and not a fault of the call."""
    text = str(error).lower()
    return isinstance(error, NotImplementedError) or any(
        word in text for word in ("meta", "fake", "data-dep")
    )
