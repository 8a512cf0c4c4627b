"""Formulas as SymInt, SymFloat and SymBool, and back."""

import sys
from typing import Any, Final

import torch

from foreshape.dims import AnyOf, Comparison, Expr
from foreshape.torch.dry.guards import current_guards
from foreshape.torch.dry.protocol import BoolNode, Both, FloatNode, IntNode
from foreshape.torch.dry.sites import is_library
from foreshape.torch.numbers import SOME_FLOAT
from foreshape.types import Real

SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN: Final = {IntNode: int, FloatNode: float, BoolNode: bool}


def to_torch(value: Any) -> Any:
    """A size, a condition or a Real as PyTorch code takes it. Anything else stays as it is."""
    if type(value) is Expr:
        return torch.SymInt(IntNode(value))  # type: ignore[no-untyped-call]
    if type(value) is Comparison or type(value) is AnyOf:
        return torch.SymBool(BoolNode(value))  # type: ignore[no-untyped-call]
    if type(value) is Real:
        return torch.SymFloat(FloatNode(value, lambda: current_guards().pin_real(value)))  # type: ignore[no-untyped-call]
    return value


def from_torch(number: Any) -> Any:
    """A SymInt, SymFloat or SymBool as a rule takes it."""
    value = number.node.value
    return SOME_FLOAT if value is None else number.node.bool_() if type(value) is Both else value


def apparent_class(number: Any) -> type:
    """As `__class__`: to the user's code, `isinstance(size, int)` is true. PyTorch's own is not misled."""
    asker = sys._getframe(1)
    if asker.f_code.co_name == "__instancecheck__" and asker.f_back:  # as of `numbers.Integral`
        asker = asker.f_back
    plain = _PLAIN.get(type(getattr(number, "node", None)))
    return plain if plain and not is_library(asker.f_code.co_filename) else type(number)
