"""What is sent, once every node has its signature."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from foreshape.analyses.schedule import bytes_of
from foreshape.analyses.sharding.frontiers import after_fetching
from foreshape.analyses.sharding.layouts import Layout, Mesh, format_layout
from foreshape.analyses.sharding.routes import Route, best_route
from foreshape.analyses.sharding.search import Problem
from foreshape.analyses.sharding.sites import Choice, Held
from foreshape.dims import Dim
from foreshape.graph import Node
from foreshape.types import Tensor, Type


class Collective(NamedTuple):
    kind: str  # "all-reduce", "all-gather", "reduce-scatter" or "all-to-all"
    tensor: str
    mesh_axis: str
    before: Layout
    after: Layout
    bytes: Dim  # sent by all ranks together
    node: Node | None = None  # the one that needs it; None for an output, or a tensor that was given a split

    def __repr__(self) -> str:
        change = f"{format_layout(self.before)} -> {format_layout(self.after)}"
        return f"{self.kind} of {self.tensor} on {self.mesh_axis}, {change}: {self.bytes} bytes"


def collectives_on(
    route: Route, name: str, each: Type, mesh: Mesh, node: Node | None = None
) -> list[Collective]:
    return [
        Collective(
            hop.kind,
            name,
            mesh.names[hop.mesh_axis],
            hop.before,
            hop.after,
            _sent(each, hop.times, hop.over),
            node,
        )
        for hop in route.hops
        if hop.times
    ]


@lru_cache(1024)
def _sent(each: Type, times: int, over: int) -> Dim:
    """An axis that only repeats its elements is sent in full."""
    return bytes_of(each.bare if isinstance(each, Tensor) else each) * times // over


class Transfer(NamedTuple):
    tensor: str
    route: Route


class Step(NamedTuple):
    """A node, with the changes of layout around it."""

    choice: Choice
    before: Mapping[int, Transfer]  # by the position of the input
    after: Mapping[int, Transfer]  # by the position of the output


def steps_of(
    problem: Problem, choices: Mapping[Node, Choice], layouts: dict[str, Layout]
) -> Iterator[tuple[Node, Step]]:
    """`layouts` holds those of inputs and weights, and gains the others that are not whole."""
    mesh = problem.setting.mesh
    held: dict[str, Held] = {name: (layout,) for name, layout in layouts.items()}
    for node in problem.inference.graph.nodes:
        if (choice := choices.get(node)) is None:
            continue
        before, after = {}, {}
        for position, (name, layout) in enumerate(zip(node.inputs, choice.inputs)):
            copies = held.get(name, (mesh.whole,))
            if layout is not None and layout not in copies:
                route = best_route(copies, layout, mesh.shape)
                assert route is not None
                before[position], held[name] = Transfer(name, route), after_fetching(copies, route)
        for position, (name, made) in enumerate(zip(node.outputs, choice.outputs)):
            layout = problem.pins.get(name, made)
            held[name] = (layout,)
            if layout != made:
                route = best_route((made,), layout, mesh.shape)
                assert route is not None
                after[position] = Transfer(name, route)
            if name and layout != mesh.whole:
                layouts[name] = layout
        yield node, Step(choice, before, after)
