"""Lay a graph out as one list of nodes, with the bodies of functions, branches and loops in their places."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from functools import cache, cached_property
from itertools import chain
from typing import Any, Final, NamedTuple

from foreshape.analyses.schedule.repeats import Repeat
from foreshape.analyses.schedule.traits import Dialect, Entry, Flops, Step, Traits
from foreshape.dims import Run, symbols_of
from foreshape.dims.expr import Atom
from foreshape.engine.body import sharing
from foreshape.engine.calling import apply_rule
from foreshape.engine.inference import Inference
from foreshape.engine.walk import Findings
from foreshape.errors import ShapeError, UsageError
from foreshape.graph import Graph, Node
from foreshape.types import Tensor, Type

MAX_UNROLLED: Final = 1_000_000

_LINK: Final = Traits(Flops(), sync="", is_link=True)
_Bodies = Mapping[Graph, Mapping[str, Type]]


class Inlined(Node):
    """A node of a body, whose tensors have names of their own in the schedule."""

    __slots__ = ("caller", "original")

    def __init__(self, original: Node, caller: Node, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__(original.call, inputs, outputs, original.source)
        self.original, self.caller = original, caller

    @property
    def name(self) -> str:
        return f"{self.caller.label} > {self.original.label}"

    @property
    def location(self) -> str:
        return self.original.location or self.caller.location


class _Scope(NamedTuple):
    types: Mapping[str, Type]
    bodies: _Bodies
    names: Mapping[str, str]  # in the schedule, of the tensors that go by another there
    caller: Node | None = None
    repeat: Repeat | None = None

    def named(self, tensors: Iterable[str]) -> list[str]:
        return [self.names.get(each, each) for each in tensors]


class Schedule:
    """A tensor of the main graph keeps its name. One inside a body is named `caller > tensor`."""

    def __init__(self, inference: Inference, dialect: Dialect) -> None:
        graph = inference.graph
        self.inference, self.dialect = inference, dialect
        self.run = _apart_from(inference.run)
        self.types: dict[str, Any] = {**inference.types, "": None}
        self.constants = [*graph.constants, *graph.defaults]
        self.nodes: list[Node] = []
        self.repeats: dict[Node, Repeat] = {}  # of the nodes that do not run just once
        self._links: dict[Node, Traits] = {}
        self.counters: set[str] = set()  # the inputs of bodies that a loop itself supplies
        self.steered: list[Node] = []  # the branches and loops
        if _unrolled_size(graph) > len(graph.nodes) + MAX_UNROLLED:
            raise UsageError(f"subgraphs and functions unroll past the limit of {MAX_UNROLLED:,} nodes")
        with self.run:
            self._add_graph(graph, _Scope(inference.types, inference.bodies, {}))
            self.steps = self._read_steps()

    def scratch(self) -> Run:
        """A run with the same facts, in which to work something out."""
        return _apart_from(self.run)

    @cached_property
    def modules(self) -> list[str]:
        """The path of each node's layer."""
        return list(map(self._module_of, self.nodes))

    def _module_of(self, node: Node) -> str:
        if not isinstance(node, Inlined):
            return self.dialect.module_of(node)
        outer, own = self._module_of(node.caller), self.dialect.module_of(node.original)
        return own if own.startswith(outer) else ".".join(filter(None, (outer, own)))

    def _read_steps(self) -> list[Step]:
        type_of, traits_of = self.types.__getitem__, cache(self.dialect.traits_of)
        known: dict[tuple[Any, ...], Step] = {}
        steps = []
        for node in self.nodes:
            link = node in self._links and node
            key: tuple[Any, ...] = (node.call, link, *map(type_of, node.inputs), *map(type_of, node.outputs))
            step = known.get(key)
            if step is None:
                traits = self._links[node] if link else traits_of(node.call)
                outputs_at = 2 + len(node.inputs)
                step = known[key] = Step(node.call, traits, key[2:outputs_at], key[outputs_at:])
            steps.append(step)
        return steps

    def _add_graph(self, graph: Graph, scope: _Scope) -> None:
        fills = self.dialect.fills
        for node in graph.nodes:
            if node.call.bodies:
                self._add_caller(node, scope)
            elif scope.caller is not None:
                self._add(_placed(node, scope), scope.repeat)
            elif node.call.name in fills and all(name in graph.constants for name in node.inputs):
                self.constants += filter(None, node.outputs)
            else:
                self.nodes.append(node)

    def _add(self, node: Node, repeat: Repeat | None) -> None:
        self.nodes.append(node)
        if repeat is not None:
            self.repeats[node] = repeat

    def _add_caller(self, node: Node, scope: _Scope) -> None:
        """Links, which are copies of the node, stand before and after each body."""
        is_function = self.dialect.is_function(node.call)
        bodies = self._walk_again(node, scope) if is_function else scope.bodies
        self.run.node = caller = _placed(node, scope)
        entries = self.dialect.entries_of(node, scope.types, bodies)
        for body in node.call.bodies:
            if not any(entry.graph is body for entry in entries):
                self._hold_constants(body, caller)
        if not entries:
            self._add(caller, scope.repeat)
            return
        own, is_loop = self.dialect.traits_of(node.call), entries[0].is_loop
        opening = _LINK._replace(
            host_inputs=own.host_inputs, unread=range(len(own.places or node.inputs)), places=own.places
        )
        self._link(caller, caller.inputs, caller.outputs if is_loop else (), scope.repeat, opening)
        if not is_function:
            self.steered.append(caller)
        steady = _symbols_in(map(scope.types.get, node.inputs))
        for entry in entries:
            repeat = (
                Repeat(caller, entry, scope.repeat, steady) if is_loop or entry.times != 1 else scope.repeat
            )
            inner = self._enter(entry, scope, _Scope(bodies.get(entry.graph, {}), bodies, {}, caller, repeat))
            self._add_graph(entry.graph, inner)
            results = inner.named(entry.graph.outputs)
            if is_function:
                self._link(caller, results, caller.outputs, repeat, _viewing(len(results)))
                return
            held = [*results, *(caller.inputs if is_loop else ())]  # every turn may read a loop's inputs
            closing = _LINK._replace(host_inputs=range(entry.has_test), unread=range(len(results), len(held)))
            self._link(caller, held, (), repeat, closing)
        if not is_loop:
            self._link(caller, (), caller.outputs, scope.repeat, _LINK)

    def _link(
        self,
        caller: Node,
        inputs: Sequence[str],
        outputs: Sequence[str],
        repeat: Repeat | None,
        traits: Traits,
    ) -> None:
        link = copy(caller)
        link.inputs, link.outputs = inputs, outputs
        self._links[link] = traits
        self._add(link, repeat)

    def _enter(self, entry: Entry, outer: _Scope, inner: _Scope) -> _Scope:
        """Name the body's own tensors, and hand it its inputs."""
        assert inner.caller is not None
        graph, names = entry.graph, dict(outer.names)
        for name in (*graph.inputs, *graph.constants, *graph.producers):
            names[name] = self._define(name, inner.caller, inner.types.get(name))
        self.constants += [names[name] for name in graph.constants]
        given = sorted(graph.inputs, key=lambda name: name not in entry.arguments)
        self.counters.update(names[name] for name in given if name not in entry.arguments)
        if given:
            sources = outer.named(entry.arguments[name] for name in given if name in entry.arguments)
            self._link(
                inner.caller, sources, [names[name] for name in given], inner.repeat, _viewing(len(sources))
            )
        return inner._replace(names=names)

    def _hold_constants(self, body: Graph, caller: Node) -> None:
        """A body that does not run is loaded all the same."""
        self.constants += [self._define(name, caller, each) for name, each in body.constants.items()]
        for inner in chain.from_iterable(node.call.bodies for node in body.nodes):
            self._hold_constants(inner, caller)

    def _define(self, name: str, caller: Node, each: Type | None) -> str:
        unique = f"{caller.label} > {name}"
        if unique in self.types:
            unique += f" ({len(self.types)})"
        self.types[unique] = each
        return unique

    def _walk_again(self, node: Node, scope: _Scope) -> _Bodies:
        """The inference keeps the types of a function's last call only."""
        findings = Findings(self.inference.sizes)
        with sharing(findings), self.run.apart() if scope.repeat else nullcontext():
            try:
                apply_rule(node.call, list(map(scope.types.get, node.inputs)))
            except ShapeError:
                return {}
        return findings.bodies


def _viewing(count: int) -> Traits:
    return _LINK._replace(aliases={i: i for i in range(count)}, unread=range(count))


def _placed(node: Node, scope: _Scope) -> Node:
    if scope.caller is None:
        return node
    return Inlined(node, scope.caller, scope.named(node.inputs), scope.named(node.outputs))


def _symbols_in(types: Iterable[Type | None]) -> frozenset[Atom]:
    sizes = (each.formulas if isinstance(each, Tensor) else each.sizes() for each in types if each)
    return frozenset().union(*map(symbols_of, chain.from_iterable(sizes)))


def _apart_from(run: Run) -> Run:
    """So that nothing an analysis asks or learns shows in the result that it analyses."""
    twin = Run()
    twin.facts, twin.names, twin.unknowns = run.facts.copy(), set(run.names), dict(run.unknowns)
    twin.facts.seniority = dict(run.facts.seniority)
    return twin


def _unrolled_size(graph: Graph) -> int:
    @cache
    def size(each: Graph) -> int:
        return len(each.nodes) + sum(size(body) for node in each.nodes for body in node.call.bodies)

    return size(graph)
