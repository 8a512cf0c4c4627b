"""Bring types up to date with the facts, and keep their formulas short."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import Any, Final, TypeVar

from foreshape.dims import Dim, Run
from foreshape.dims.expr import UNKNOWN, VALUE
from foreshape.types import Tensor, Type

MAX_FORMULA: Final = 300  # characters

_T = TypeVar("_T", bound=Type)


class Settler:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._simplifier = run.facts.simplifier
        self._final: set[Dim] = set()  # formulas that the present facts leave as they are

    def settle(self, each: _T) -> _T:
        return self.settle_each((each,))[0]  # type: ignore[no-any-return]

    def settle_each(self, types: Iterable[Any]) -> list[Any]:
        """None stays None."""
        if self._simplifier is not self._run.facts.simplifier:
            self._simplifier = self._run.facts.simplifier
            self._final = set()
        settled = []
        for each in types:
            is_final = self._final.issuperset(each.formulas) if type(each) is Tensor else each is None
            settled.append(each if is_final else each.map(self._shorten))
        return settled

    def settle_all(self, types: Mapping[str, Any]) -> dict[str, Type]:
        distinct = list(dict.fromkeys(types.values()))
        settled = self.settle_each(distinct)
        if settled == distinct:
            return dict(types)
        return dict(zip(types, map(dict(zip(distinct, settled)).__getitem__, types.values())))

    def _shorten(self, size: Dim) -> Dim:
        run = self._run
        given, size = size, run.facts.simplify(size)
        if isinstance(size, int):
            return size
        if (
            len(size.key) < MAX_FORMULA // 2
            or len(str(size)) <= MAX_FORMULA
            or (size.atom and size.atom.name)
        ):
            if size is given:
                self._final.add(size)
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
