"""Formulas as data, which the page works out without running any text. Numbers are digits, never floats."""

from collections.abc import Mapping
from typing import Any

from foreshape.dims import Condition, Dim, Unknown, options_of
from foreshape.dims.expr import Atom


class Formulas:
    """`rows` holds each distinct formula once, after those that it is made of."""

    def __init__(self, unknowns: Mapping[str, Unknown]) -> None:
        self.rows: list[list[Any]] = []
        self.texts: dict[int, str] = {}  # of the formulas that are shown
        self._unknowns = unknowns
        self._positions: dict[Dim, int] = {}

    def shown(self, size: Dim) -> int:
        position = self.add(size)
        if position not in self.texts and not isinstance(size, int):
            self.texts[position] = str(size)
        return position

    def add(self, size: Dim) -> int:
        if size not in self._positions:
            row = self._row(size)
            self._positions[size] = len(self.rows)
            self.rows.append(row)
        return self._positions[size]

    def condition(self, condition: bool | Condition) -> list[list[Any]]:
        """Comparisons with 0, of which one must hold."""
        if isinstance(condition, bool):
            return [[">=", self.add(0)]] * condition
        options = options_of(condition)
        return [[each.relation, self.add(each.expr)] for each in options]

    def _row(self, size: Dim) -> list[Any]:
        if isinstance(size, int):
            return ["sum", str(size)]
        if size.atom:
            return self._atom_row(size.atom)
        terms = [
            [str(factor), *[self.add(each.expr) for each in term]] for term, factor in size.terms.items()
        ]
        return ["sum", str(size.constant), *terms]

    def _atom_row(self, atom: Atom) -> list[Any]:
        if atom.args:
            return [atom.kind, *map(self.add, atom.args)]
        named = self._unknowns.get(atom.name)
        if named is not None and named.definition is not None:
            return ["max", self.add(named.definition)]
        return ["size" if atom.kind == "size" or named else "uncounted", atom.name]
