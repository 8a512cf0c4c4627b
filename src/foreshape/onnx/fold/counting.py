"""Count the nodes of a model, subgraphs included. A Constant is a weight, and does not count."""

from collections import Counter
from typing import NamedTuple

from onnx import GraphProto

from foreshape.onnx.fold.scopes import graphs_within, subgraphs


class Census(NamedTuple):
    """A size node is a Shape, a Size, or a node fed only by size nodes and constants."""

    operators: Counter[str]
    size_nodes: int

    @property
    def nodes(self) -> int:
        return self.operators.total()


def take_census(graph: GraphProto) -> Census:
    operators: Counter[str] = Counter()
    known, size_nodes = {""}, 0
    for scope in graphs_within(graph):
        known.update(each.name for each in scope.initializer)
        for node in scope.node:
            is_size = node.op_type in ("Shape", "Size") or (
                known.issuperset(node.input) and not subgraphs(node)
            )
            if is_size:
                known.update(node.output)
            if node.op_type != "Constant":
                operators[node.op_type] += 1
                size_nodes += is_size
    return Census(operators, size_nodes)
