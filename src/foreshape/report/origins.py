"""Where each size of each tensor was made, for all tensors in one pass. The page follows the links."""

from typing import Any, Final

from foreshape.analyses.sources import Place, Sources
from foreshape.dims import Dim, symbols_of
from foreshape.engine.inference import Inference
from foreshape.types import Tensor

MAX_SOURCES: Final = 8


class Origins:
    """A step is where a size first stands. A formula has one step in all; a number, one for each making."""

    def __init__(self, inference: Inference) -> None:
        self.steps: list[tuple[Dim, Place, list[int]]] = []  # each with the steps that it comes from
        self._sources, self._producers = Sources(inference), inference.graph.producers
        self._of_place: dict[Place, int] = {}
        self._of_formula: dict[Dim, int] = {}

    def of(self, name: str, each: Any) -> tuple[int, ...]:
        """The step of each axis. Ask in the order of the run, inputs first."""
        shape = each.shape if isinstance(each, Tensor) else None
        known = self._of_formula
        return tuple(
            [
                known[size] if size in known else self._trace(Place(name, i))
                for i, size in enumerate(shape or ())
            ]
        )

    def _trace(self, start: Place) -> int:
        pending = [start]
        while pending:
            place = pending[-1]
            size = self._sources.size_at(place)
            if size in self._of_formula:
                self._of_place[place] = self._of_formula[size]
            if place not in self._of_place:
                node = self._producers.get(place.tensor)
                sources = self._sources.of(place, node)[:MAX_SOURCES] if node else []
                if missing := [each for each in sources if each not in self._of_place]:
                    pending += missing
                    continue
                self._of_place[place] = self._step(size, place, [self._of_place[each] for each in sources])
            pending.pop()
        return self._of_place[start]

    def _step(self, size: Dim, place: Place, sources: list[int]) -> int:
        if len(sources) == 1 and self.steps[sources[0]][0] == size:
            return sources[0]
        if not isinstance(size, int):
            # What came by a way that carries no formula, such as a float, is traced to its own first step.
            sources = [each for each in sources if not isinstance(self.steps[each][0], int)]
            missing = size.symbols.difference(*[symbols_of(self.steps[each][0]) for each in sources])
            sources += sorted(self._of_formula[s.expr] for s in missing if s.expr in self._of_formula)
            self._of_formula[size] = len(self.steps)
        self.steps.append((size, place, sources))
        return len(self.steps) - 1
