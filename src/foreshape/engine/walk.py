"""The walk over a graph: one memo lookup for each node, and the rule on a miss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any

from foreshape.dims import Dim, current
from foreshape.engine.calling import apply_rule
from foreshape.engine.declared import adopt_declared
from foreshape.engine.demand import Demand
from foreshape.engine.faults import Fault
from foreshape.engine.numbering import Numbering
from foreshape.engine.settling import Settler
from foreshape.errors import ModelError, ShapeError
from foreshape.graph import Call, Graph, Node
from foreshape.types import Tensor, Type

_Memo = dict[tuple[Any, ...], Sequence[Type]]


@dataclass
class Findings:
    """What a walk shares with the walks of its subgraphs."""

    sizes: Mapping[str, Dim]
    faults: list[Fault] = field(default_factory=list)
    unruled: list[Node] = field(default_factory=list)
    bodies: dict[Graph, dict[str, Type]] = field(default_factory=dict)
    depth: int = 0  # of the body being walked
    expanded: int = 0  # the nodes walked inside bodies


class Walk:
    """The memo lives for one walk, within which facts only grow: so a hit is sound, and has nothing to replay."""

    def __init__(self, graph: Graph, given: Mapping[str, Type | None], findings: Findings) -> None:
        self.graph = graph
        self.findings = findings
        self.types: dict[str, Any] = {**graph.constants, **given, "": None}
        self.settler = Settler(current())
        self.numbering = Numbering(graph, self.types)
        self.demand = Demand(self)
        self._run = current()
        self._given = given
        self._memo: _Memo = {}
        self._supplied_memo: _Memo = {}  # kept apart, since a hit in the other would skip looking for values
        self._minted: dict[Call, dict[Hashable, Sequence[Type]]] = {}
        self._failed: set[Node] = set()

    def walk(self) -> None:
        defined = len(self.types)
        visited = self._visit(self.graph.nodes)
        if visited < len(self.graph.nodes):
            self.graph.sort(self._given)
            self._visit(self.graph.nodes[visited:])
        self._check_definitions(defined)

    def _visit(self, nodes: list[Node]) -> int:
        """Returns how many nodes it passed, before any that comes ahead of its inputs."""
        types, memo = self.types, self._memo
        type_of = types.__getitem__
        for node in nodes:
            try:
                key = (node.call, *map(type_of, node.inputs))
            except KeyError:
                return nodes.index(node)
            outputs = memo.get(key) or self._miss(node, key)
            if len(outputs) == 1 and (name := node.outputs[0]):
                types[name] = outputs[0]
            else:
                types.update(zip(node.outputs, outputs))
                types[""] = None
        return len(nodes)

    def _check_definitions(self, defined: int) -> None:
        names = list(chain.from_iterable(map(attrgetter("outputs"), self.graph.nodes)))
        if len(self.types) < defined + len(names) - names.count(""):
            counts = Counter([*filter(None, names), *{*self._given, *self.graph.constants}])
            raise ModelError(f'the tensor "{counts.most_common(1)[0][0]}" is defined twice')
        for name in self.graph.outputs:
            if self.types.get(name) is None:
                raise ModelError(f'the output "{name}" is not defined by any node')

    def _miss(self, node: Node, key: tuple[Any, ...]) -> Sequence[Type]:
        operator = node.call.operator
        if operator is None:
            self._run.node = node
            self.findings.unruled.append(node)
            return adopt_declared(node, self.graph, key[1:], self.findings.sizes)
        for position in operator.needs and operator.needed(len(node.inputs)):
            if type(needed := key[position + 1]) is Tensor and needed.value is None:
                if self.demand.supply(node, operator.needed(len(node.inputs))):
                    return self.recompute(node)
                break
        return self._compute(node, key, self._memo)

    def recompute(self, node: Node) -> Sequence[Type]:
        """The outputs of a node, now that its inputs have what values they can have."""
        key = (node.call, *map(self.types.__getitem__, node.inputs))
        return self._supplied_memo.get(key) or self._compute(node, key, self._supplied_memo)

    def _compute(self, node: Node, key: tuple[Any, ...], memo: _Memo) -> Sequence[Type]:
        if node.call in self._minted and (twin := self._minted[node.call].get(self.numbering.of_node(node))):
            return twin
        run, settle = self._run, self.settler.settle
        run.node = node
        inputs = [settle(each) if each is not None and each.is_symbolic else each for each in key[1:]]
        unknowns = len(run.unknowns)
        try:
            outputs = apply_rule(node.call, inputs)
        except ShapeError as error:
            if node not in self._failed:
                self._failed.add(node)
                self.findings.faults.append(Fault(node, error.with_traceback(None), self.graph, inputs))
            return node.call.blank_outputs(inputs)
        is_minting = len(run.unknowns) > unknowns
        if is_minting or node.call.operator.kernel:  # type: ignore[union-attr]
            outputs = self.demand.measure(node, outputs, unknowns)
        if not is_minting and not node.call.operator.kernel:  # type: ignore[union-attr]
            memo[key] = outputs
        else:  # a new unknown is shared only with nodes that compute the very same thing
            self._minted.setdefault(node.call, {})[self.numbering.of_node(node)] = outputs
        return outputs

    def has_refused(self, node: Node) -> bool:
        return node in self._failed

    def settled_types(self) -> dict[str, Type]:
        """Every type, simplified with all that was learned."""
        self._run.node = None
        settled = self.settler.settle_all(self.types)
        del settled[""]
        return settled
