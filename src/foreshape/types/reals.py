"""A float that was computed from sizes."""

from typing import NamedTuple

from foreshape.dims import Dim


class Real(NamedTuple):
    """numerator / denominator, or its square root, as a float holds it. The denominator is positive."""

    numerator: Dim
    denominator: Dim = 1
    roundings: int = 0  # how many steps may have rounded; none has moved it across a whole number
    is_root: bool = False
    limited: tuple[Dim, ...] = ()  # the above holds while these fit the float's mantissa

    def __repr__(self) -> str:
        text = f"float({self.numerator})" + ("" if self.denominator == 1 else f" / ({self.denominator})")
        return f"sqrt({text})" if self.is_root else text
