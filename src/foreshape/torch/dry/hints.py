"""The number that each symbolic size is taken to be, where code must have an answer."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any, Final

from foreshape.analyses.nearest import broken_by, repairs
from foreshape.dims import Condition
from foreshape.engine.inference import size_names
from foreshape.types import Tensor

STEPS: Final = (64, 224, 1024)  # hints are multiples of one of these, which strided layers divide

_LEADING: Final = (2, 3, 5, 7, 11, 13)  # for a size that is first among its input's axes
_SCALES: Final = (4, 16, 64, 256)


class Hints:
    def __init__(
        self, types: Sequence[Any] = (), stated: Mapping[str, int] | None = None, step: int = STEPS[0]
    ) -> None:
        """Each size that the user has stated none for gets its own, so that no two seem equal by chance."""
        names = size_names(types)
        self.stated = {name: hint for name, hint in (stated or {}).items() if name in names}
        leading = size_names(Tensor(each.dtype, each.dims[:1]) for each in types if each.rank > 1)
        small = (each for each in _LEADING if each not in self.stated.values())
        large = (each for each in count(2 * step, step) if each not in self.stated.values())
        self.numbers = {
            name: self.stated[name]
            if name in self.stated
            else (name in leading and next(small, 0)) or next(large)
            for name in names
        }

    def meeting(self, conditions: Iterable[Condition]) -> dict[str, int]:
        """The numbers, moved where they must be to meet these conditions. Stated ones move last."""
        known = [each for each in conditions if all(size.name in self.numbers for size in each.symbols)]
        if broken := broken_by(self.numbers, known):
            free = {size.name for each in broken for size in each.symbols} - self.stated.keys()
            scaled = [self.numbers | {name: self.numbers[name] * by for name in free} for by in _SCALES]
            roomy = [each for each in scaled if not broken_by(each, known)][:2]  # well clear of a least size
            moved = roomy[::-1] or sorted(repairs(self.numbers, sorted(known, key=str)), key=self._overruled)
            self.numbers = dict(moved[0]) if moved else self.numbers
        return self.numbers

    def _overruled(self, numbers: Mapping[str, int]) -> int:
        return sum(numbers[name] != hint for name, hint in self.stated.items())
