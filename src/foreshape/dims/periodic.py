"""Formulas in one symbol that repeat, such as `2*((h + 3) // 4) - (h + 1) // 2`, solved over one period."""

from __future__ import annotations

from math import lcm
from typing import Final, NamedTuple

from foreshape.dims.expr import QUOTIENT, Dim, Expr

LONGEST_PERIOD: Final = 2048


class Residues(NamedTuple):
    """The symbol modulo `period` is one of `allowed`."""

    period: int
    allowed: frozenset[int]

    def modulo(self, modulus: int) -> int | None:
        """The symbol modulo another number, if there is but one possibility."""
        if self.period % modulus:
            return None
        found = {residue % modulus for residue in self.allowed}
        return found.pop() if len(found) == 1 else None

    def meet(self, other: Residues) -> Residues:
        period = lcm(self.period, other.period)
        if period > LONGEST_PERIOD:
            return self
        candidates = (start + residue for start in range(0, period, self.period) for residue in self.allowed)
        return Residues(period, frozenset(n for n in candidates if n % other.period in other.allowed))


def zeros_of(expr: Expr) -> Residues | None:
    """Where a repeating formula in one symbol is 0. None for any other formula."""
    period = _period(expr) if len(expr.symbols) == 1 else None
    if period is None or period > LONGEST_PERIOD:
        return None
    *values, again = _tabulate(expr, period + 1)
    if again != values[0]:
        return None
    return Residues(period, frozenset(n for n, value in enumerate(values) if not value))


def _period(dim: Dim) -> int | None:
    """A step in the symbol that always changes the formula by the same amount."""
    period = 1
    for first, *others in () if isinstance(dim, int) else dim.terms:
        if others:
            return None
        if first.args:
            divisor = first.args[-1]
            inner = _period(first.args[0]) if first.kind == QUOTIENT else None
            if inner is None or not isinstance(divisor, int):
                return None
            period = lcm(period, inner * divisor)
    return period


def _tabulate(dim: Dim, count: int) -> list[int]:
    if isinstance(dim, int):
        return [dim] * count
    totals = [dim.constant] * count
    for (atom,), factor in dim.terms.items():
        values = list(range(count))
        if atom.args:
            values = [x // n for x, n in zip(*[_tabulate(arg, count) for arg in atom.args])]
        totals = [total + factor * value for total, value in zip(totals, values)]
    return totals
