"""Choose a signature for every node."""

from collections.abc import Mapping
from functools import cache
from typing import Final, NamedTuple

from foreshape.analyses.sharding.frontiers import Advance, Beam, Move
from foreshape.analyses.sharding.layouts import PARTIAL, Layout
from foreshape.analyses.sharding.parts import RecordOf
from foreshape.analyses.sharding.routes import route
from foreshape.analyses.sharding.sites import Choice, Setting, Site
from foreshape.engine.inference import Inference
from foreshape.errors import UsageError
from foreshape.graph import Node
from foreshape.types import ANYTHING

WIDTH: Final = 16  # the states that the search carries


class Problem:
    """`pins` say how inputs and weights lie, and how other tensors must. Those in `unsplit` stay whole."""

    def __init__(
        self,
        inference: Inference,
        setting: Setting,
        pins: Mapping[str, Layout],
        record_of: RecordOf,
        unsplit: Mapping[str, str],
    ) -> None:
        self.inference, self.setting, self.unsplit = inference, setting, unsplit
        graph = inference.graph
        self.pins = dict.fromkeys(graph.outputs, setting.mesh.whole) | dict(pins)
        self.weight = cache(setting.weight)
        self.last_reader = {name: node for node in graph.nodes for name in node.inputs if name}
        self._record_of = cache(record_of)
        self._sites: dict[tuple[object, ...], Site] = {}
        self._of_node: dict[Node, Site] = {}

    def site(self, node: Node) -> Site:
        if node not in self._of_node:
            types = self.inference.types
            inputs = tuple(map(types.get, node.inputs))
            outputs = tuple([types.get(name, ANYTHING) for name in node.outputs])
            key = (node.call, inputs, outputs)
            if key not in self._sites:
                self._sites[key] = Site(self._record_of(node.call), node.call, inputs, outputs, self.setting)
            self._of_node[node] = self._sites[key]
        return self._of_node[node]


class Solution(NamedTuple):
    cost: int
    choices: dict[Node, Choice]  # a node that is left out has whole inputs, and runs unsplit


def solve(problem: Problem) -> dict[Node, Choice]:
    """A beam may drop the greedy path, so that is walked too."""
    solutions = filter(None, [search(problem, WIDTH), search(problem, 1)])
    best = min(solutions, key=lambda each: each.cost, default=None)
    if best is None:
        names = [name for name, pin in problem.pins.items() if PARTIAL in pin]
        made = [name for name in names if name in problem.inference.graph.producers]
        raise UsageError(f"no plan was found that leaves {' and '.join(map(repr, made[:3]))} a partial sum")
    return best.choices


def search(problem: Problem, width: int) -> Solution | None:
    """With a width of 1 it is greedy: each node takes its cheapest signature."""
    graph, types, pins = problem.inference.graph, problem.inference.types, problem.pins
    whole, last_reader = problem.setting.mesh.whole, problem.last_reader
    beam = Beam(problem.setting.mesh, width)
    frontier, cost = beam.start, 0
    live: list[str] = []  # the tensors in the frontier's slots
    waiting = {name: pin for name, pin in pins.items() if pin != whole}
    spread = set(waiting)  # what is live or waiting: a node that touches none of it has nothing to choose
    trail: list[tuple[Node, Advance]] = []
    for node in graph.nodes:
        if spread.isdisjoint(node.inputs) and spread.isdisjoint(node.outputs):
            continue
        site = problem.site(node)
        read = [node.inputs[position] for position in site.reads]
        entering = [name for name in dict.fromkeys(read) if name not in live]
        slots = [*live, *entering, *node.outputs]
        move = Move(
            site,
            not problem.unsplit.keys().isdisjoint(node.outputs),
            tuple([(waiting.pop(name, whole), problem.weight(types[name])) for name in entering]),
            tuple(map(slots.index, read)),
            tuple(map(pins.get, node.outputs)),
            tuple(map(problem.weight, site.outputs)),
            tuple([last_reader.get(name, node) is not node for name in slots]),
        )
        advance = beam.advance(frontier, move)
        if advance is None:
            return None
        trail.append((node, advance))
        frontier, cost = advance.frontier, cost + advance.cost
        live = [slots[slot] for slot in advance.kept]
        spread.difference_update(slots)
        spread.update(live)
        for name in node.outputs:
            waiting.pop(name, None)
    choices, state = {}, 0
    for node, advance in reversed(trail):
        state, choices[node] = advance.trail[state]
    return Solution(cost, choices)


def slice_early(problem: Problem, choices: dict[Node, Choice]) -> dict[str, Layout]:
    """Make only the slice of a tensor that all its readers take. Returns the layouts in which to store weights.

    It sends no more, and saves each rank work and memory.
    """
    graph, mesh = problem.inference.graph, problem.setting.mesh
    conditions = {each for choice in choices.values() for each in choice.conditions}
    wanted: dict[str, Layout | None] = dict.fromkeys(
        [*problem.pins, *problem.unsplit]
    )  # None where they differ

    def is_slice(old: Layout | None, new: Layout | None) -> bool:
        found = old and new and route(old, new, mesh.shape)
        return old == new or bool(found and not found.collectives)

    @cache
    def narrowed(site: Site, old: Choice, outputs: tuple[Layout, ...]) -> Choice:
        for new in site.slicings(list(outputs), old) if all(map(is_slice, old.outputs, outputs)) else ():
            if all(map(is_slice, old.inputs, new.inputs)) and conditions.issuperset(new.conditions):
                return new
        return old

    for node in reversed(graph.nodes):
        choice = choices.get(node)
        outputs = tuple([wanted.get(name) or mesh.whole for name in node.outputs])
        if outputs != (choice.outputs if choice else (mesh.whole,) * len(outputs)):
            site = problem.site(node)
            choice = choices[node] = narrowed(site, choice or site.replicated, outputs)
        for name, layout in zip(node.inputs, choice.inputs if choice else [mesh.whole] * len(node.inputs)):
            if layout and wanted.setdefault(name, layout) != layout:
                wanted[name] = None
    return {name: each for name in graph.initializers if (each := wanted.get(name)) and PARTIAL not in each}
