"""A node that refuses its inputs, and the message that tells the reader where to look."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from foreshape.errors import ShapeError
from foreshape.graph import Graph, Node
from foreshape.types import Tensor, Type


@dataclass(frozen=True)
class Fault:
    node: Node
    error: ShapeError
    graph: Graph
    inputs: Sequence[Type | None]

    def __str__(self) -> str:
        location = [f"  at {self.node.location}"] if self.node.location else []
        return "\n".join([f"{self.node}: {self.error}", *self.sources(), *location])

    def sources(self) -> Iterator[str]:
        """Where each clashing size stands among the inputs; or failing that, what the inputs are."""
        unmentioned = {name: each for name, each in zip(self.node.inputs, self.inputs) if each is not None}
        located = 0
        for size in self.error.sizes:
            for name, each in unmentioned.items():
                if isinstance(each, Tensor) and (place := _place_of(size, each, from_end=not located)):
                    yield f'  {size}: {place} of "{name}", {each}, {self._origin(name)}'
                    del unmentioned[name]
                    located += 1
                    break
        if located < 2:
            for name, each in list(unmentioned.items())[:8]:
                value = f" = {list(each.value)}" if isinstance(each, Tensor) and each.value else ""
                yield f'  input "{name}", {each}{value}, {self._origin(name)}'

    def _origin(self, name: str) -> str:
        if name in self.graph.inputs:
            return "an input"
        if name in self.graph.constants:
            return "a constant"
        producer = self.graph.producers.get(name)
        return (
            f'from node "{producer.label}" ({producer.call.name})' if producer else "from the enclosing graph"
        )


def _place_of(size: object, tensor: Tensor, from_end: bool) -> str | None:
    axes = [axis for axis, each in enumerate(tensor.shape or ()) if each == size]
    if axes:
        return f"axis {axes[-1 if from_end else 0]}"
    return "an element" if size in (tensor.value or tensor.span or ()) else None
