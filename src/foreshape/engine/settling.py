"""Bring types up to date with the facts, and keep their formulas short."""

from collections.abc import Mapping
from math import inf
from typing import Final, TypeVar

from foreshape.dims import Dim, Run
from foreshape.dims.expr import UNKNOWN, VALUE
from foreshape.types import Type

MAX_FORMULA: Final = 300  # characters

_T = TypeVar("_T", bound=Type)


class Settler:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._simplifier = run.facts.simplifier
        self._settled: dict[Type, Type] = {}

    def settle(self, each: _T) -> _T:
        if self._simplifier is not self._run.facts.simplifier:
            self._simplifier = self._run.facts.simplifier
            self._settled = {}
        found = self._settled.get(each)
        if found is None:
            found = self._settled[each] = each.map(self._shorten)
        return found  # type: ignore[return-value]

    def settle_all(self, types: Mapping[str, Type]) -> dict[str, Type]:
        settled = {each: each and self.settle(each) for each in dict.fromkeys(types.values())}
        return dict(zip(types, map(settled.__getitem__, types.values())))

    def _shorten(self, size: Dim) -> Dim:
        run = self._run
        size = run.facts.simplify(size)
        if isinstance(size, int) or size.atom and not size.atom.args:  # noqa: RUF021
            return size
        if len(size.key) < MAX_FORMULA // 2 or len(str(size)) <= MAX_FORMULA:
            return size
        if size not in run.shared:
            low, high = run.facts.prover.interval(size)
            run.shared[size] = run.mint(
                f"its formula is longer than {MAX_FORMULA} characters",
                "long",
                low=None if low == -inf else int(low),
                high=None if high == inf else int(high),
                kind=UNKNOWN if low >= 0 else VALUE,
                definition=size,
            )
        return run.shared[size]
