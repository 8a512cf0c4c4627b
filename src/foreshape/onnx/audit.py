"""Hold claims about tensors against the tensors of one real run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from foreshape.dims import Condition, Dim, Expr, Facts, equal, substitute, substitute_in
from foreshape.types import UNKNOWN_DTYPE, Element, Map, Optional, Real, Sequence, Tensor, Type

Definition: TypeAlias = Callable[[Mapping[str, int]], Dim | None]
"""What a named size comes to, given those known so far."""

_FLOAT_TOLERANCE: Final = 1e-6
_FLOAT_EXACT: Final = 1 << 24  # float32 holds every whole number below this


class Contradiction(NamedTuple):
    """`kind` is dtype, rank, size, value, bound, requirement or fault; `subject` a tensor or a node."""

    kind: str
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.detail}"


class _Number(NamedTuple):
    """One claimed number beside the real one."""

    kind: str
    tensor: str
    place: str
    said: Element
    real: Any


class Audit:
    """Give it each tensor with `hold`, then call `settle`.

    A name that is not among `sizes` takes the value that it first stands for, and must keep it everywhere.
    """

    def __init__(self, sizes: Mapping[str, int], definitions: Mapping[str, Definition] | None = None) -> None:
        self.known = dict(sizes)
        self.contradictions: list[Contradiction] = []
        self._definitions = definitions or {}
        self._numbers: list[_Number] = []
        self._witnesses: dict[str, _Number] = {}
        self._opaque: dict[Dim, _Number] = {}  # formulas in names that no tensor shows
        self._evaluated: dict[Expr, Dim | None] = {}

    def hold(self, name: str, claim: Type, real: Any) -> None:
        if isinstance(claim, Tensor):
            self._hold_tensor(name, claim, real)
        elif isinstance(claim, Optional):
            if claim.present not in (None, real is not None):
                self._refute("value", name, f"it is said to be {'present' if claim.present else 'absent'}")
            elif real is not None:
                self.hold(name, claim.content, real)
        elif isinstance(claim, Map) and isinstance(real, dict):
            if any(isinstance(key, str) != (claim.key == "string") for key in real):
                self._refute("dtype", name, f"its keys are said to be {claim.key}")
        elif isinstance(claim, Sequence) and isinstance(real, list):
            self._hold_sequence(name, claim, real)
        else:
            self._refute("dtype", name, f"it is said to be {claim}, and is {_described(real)}")

    def _hold_tensor(self, name: str, claim: Tensor, real: Any, ragged: Iterable[int] = ()) -> bool:
        """False if even the dtype or the rank is wrong."""
        if not isinstance(real, np.ndarray):
            if claim.dtype != UNKNOWN_DTYPE or claim.shape is not None:
                self._refute("dtype", name, f"it is said to be {claim}, and is {_described(real)}")
            return False
        wrong_dtype = claim.dtype not in (UNKNOWN_DTYPE, _dtype_name(real.dtype))
        if wrong_dtype or (claim.shape is not None and len(claim.shape) != real.ndim):
            kind = "dtype" if wrong_dtype else "rank"
            self._refute(kind, name, f"it is said to be {claim}, and is {_described(real)}")
            if claim.shape and real.shape == (0,):  # all that a loop of no turns shows is that it took none
                self._compare("size", name, "axis 0", claim.shape[0], 0)
            return False
        for axis, (said, size) in enumerate(zip(claim.sizes(), real.shape)):
            if said != size and axis not in ragged:
                self._compare("size", name, f"axis {axis}", said, size)
        if claim.unranked_count is not None:
            self._compare("size", name, "the number of elements", claim.unranked_count, real.size)
        if claim.value is not None and len(claim.value) == real.size:
            for index, (said, element) in enumerate(zip(claim.value, real.ravel().tolist())):
                if said != element:
                    self._compare("value", name, f"element {index}", said, element)
        if claim.span is not None and real.size:
            self._compare("value", name, "the least element", claim.span[0], real.min().item())
            self._compare("value", name, "the greatest element", claim.span[1], real.max().item())
        return True

    def _hold_sequence(self, name: str, claim: Sequence, real: list[Any]) -> None:
        self._compare("size", name, "the length", claim.length, len(real))
        for said, item in zip(claim.items or (), real):
            self.hold(name, said, item)
        shared = claim.item or Tensor(claim.dtype)
        if not isinstance(shared, Tensor):
            for item in real:
                self.hold(name, shared, item)
        elif all(self._hold_tensor(name, shared, item, claim.ragged) for item in real):
            for axis in sorted(claim.ragged):
                total = sum(item.shape[axis] for item in real)
                self._compare("size", name, f"the total of axis {axis}", shared.dims[axis], total)

    def _compare(self, kind: str, tensor: str, place: str, said: Element, real: Any) -> None:
        self._numbers.append(_Number(kind, tensor, place, said, real))

    def _refute(self, kind: str, tensor: str, detail: str) -> None:
        self.contradictions.append(Contradiction(kind, f'"{tensor}"', detail))

    def settle(self) -> None:
        """Find what each name stands for, and compare every number."""
        while self._define() or self._learn(skipped=self._definitions) or self._learn(skipped=()):
            self._evaluated.clear()
        for number in self._numbers:
            expected = self._value_of(number.said)
            if isinstance(expected, Expr):
                first = self._opaque.setdefault(expected, number)
                if first.real != number.real:
                    self._refute_number(number, first.real, [first])
            elif expected is None or not _agree(expected, number):
                names = (
                    sorted(each.name for each in number.said.symbols) if isinstance(number.said, Expr) else ()
                )
                self._refute_number(
                    number, expected, [self._witnesses[n] for n in names if n in self._witnesses]
                )

    def breaks(self, condition: bool | Condition) -> bool:
        """Whether it is surely false in this run."""
        return substitute_in(condition, self.known) is False

    def rules_out(self, condition: bool | Condition) -> bool:
        """Like `breaks`, but it reasons about the names that show only within formulas too."""
        facts = Facts()
        for formula, number in self._opaque.items():
            facts.learn(equal(formula, int(number.real)))
        return facts.decide(substitute_in(condition, self.known)) is False

    def _refute_number(self, number: _Number, expected: object, witnesses: list[_Number]) -> None:
        said = f"{_spelled(number.said)}" + (f" = {expected}" if isinstance(number.said, Expr | Real) else "")
        sources = "".join(f', as in {each.place} of "{each.tensor}"' for each in witnesses[:1])
        self._refute(
            number.kind, number.tensor, f"{number.place} is said to be {said}{sources}, and is {number.real}"
        )

    def _define(self) -> bool:
        found = {
            name: define(self.known) for name, define in self._definitions.items() if name not in self.known
        }
        numbers = {name: size for name, size in found.items() if isinstance(size, int)}
        self.known.update(numbers)
        return bool(numbers)

    def _learn(self, skipped: Iterable[str]) -> bool:
        """Solve each claim that is linear in one open name; bare names first, as they are the surest."""
        before = len(self.known)
        for number in sorted(
            self._open(), key=lambda number: not isinstance(number.said, Expr) or not number.said.atom
        ):
            left = self._value_of(number.said)
            if isinstance(left, Expr) and left.is_plain and len(left.terms) == 1:
                (((first, *others), factor),) = left.terms.items()
                value, rest = divmod(int(number.real) - left.constant, factor)
                if not (others or rest or first.name in self.known or first.name in skipped):
                    self.known[first.name], self._witnesses[first.name] = value, number
        return len(self.known) > before

    def _open(self) -> Iterator[_Number]:
        for number in self._numbers:
            if isinstance(number.said, Expr) and isinstance(self._value_of(number.said), Expr):
                yield number

    def _value_of(self, said: Element) -> Dim | float | None:
        """None where it divides by zero, and NaN for a float of which nothing is claimed at these sizes."""
        if isinstance(said, Real):
            top, bottom = self._value_of(said.numerator), self._value_of(said.denominator)
            limited = map(self._value_of, said.limited)
            fits = all(isinstance(each, int) and abs(each) < _FLOAT_EXACT for each in limited)
            if not (fits and isinstance(top, int) and isinstance(bottom, int) and bottom):
                return math.nan
            return math.sqrt(abs(top / bottom)) if said.is_root else top / bottom
        if not isinstance(said, Expr):
            return said
        if said not in self._evaluated:
            try:
                self._evaluated[said] = substitute(said, self.known)
            except ZeroDivisionError:
                self._evaluated[said] = None
        return self._evaluated[said]


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return Tensor.from_array(np.empty(0, dtype), keep_value=False).dtype


def _agree(expected: float, number: _Number) -> bool:
    if not isinstance(number.said, Real) or math.isnan(expected):
        return bool(expected == number.real) or math.isnan(expected)
    if abs(expected) >= _FLOAT_EXACT or not number.said.roundings:
        return math.isclose(expected, number.real, rel_tol=_FLOAT_TOLERANCE)
    return bool(
        math.floor(expected) == math.floor(number.real)
        and abs(expected - number.real) < 0.01 + abs(expected) * _FLOAT_TOLERANCE
    )


def _spelled(said: Element) -> str:
    """A name as its author wrote it, without backticks."""
    return said.atom.name if isinstance(said, Expr) and said.atom and said.atom.name else str(said)


def _described(real: Any) -> str:
    if isinstance(real, np.ndarray):
        return str(Tensor.from_array(real, keep_value=False))
    return "a sequence" if isinstance(real, list) else "a map" if isinstance(real, dict) else "absent"
