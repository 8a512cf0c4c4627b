"""What `fs.infer` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from foreshape.dims import Assumption, Requirement, Unknown
from foreshape.engine.faults import Fault
from foreshape.engine.inference import Inference
from foreshape.types import Type


class Result(Mapping[str, Type]):
    """The type of each tensor, by name, and what the model requires of its inputs."""

    def __init__(
        self,
        infer: Callable[[Mapping[str, int | str]], Inference],
        dims: Mapping[str, int | str],
        strict: bool,
    ) -> None:
        """`infer` works the model out at the given sizes; `bind` calls it again."""
        self._infer, self._dims, self._strict = infer, dict(dims), strict
        self.inference = infer(dims).raise_faults() if strict else infer(dims)

    def __getitem__(self, name: str) -> Type:
        return self.inference.type_with_value(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.inference.types)

    def __len__(self) -> int:
        return len(self.inference.types)

    @property
    def inputs(self) -> dict[str, Type]:
        return {name: self[name] for name in self.inference.graph.inputs}

    @property
    def outputs(self) -> list[Type]:
        return [self[name] for name in self.inference.graph.outputs]

    @property
    def requirements(self) -> list[Requirement]:
        return self.inference.run.requirements

    @property
    def assumptions(self) -> list[Assumption]:
        return list(self.inference.run.assumptions.values())

    @property
    def unknowns(self) -> list[Unknown]:
        return list(self.inference.run.unknowns.values())

    @property
    def guards(self) -> list[Requirement]:
        return self.inference.guards

    @property
    def faults(self) -> list[Fault]:
        return self.inference.faults

    def bind(self, dims: Mapping[str, int | str] | None = None, /, **sizes: int | str) -> Result:
        """The result at these input sizes, with their requirements decided."""
        return Result(self._infer, {**self._dims, **(dims or {}), **sizes}, self._strict)
