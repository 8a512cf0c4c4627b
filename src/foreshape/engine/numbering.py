"""Tell when two nodes surely compute the same thing, so that one source of data gets one unknown."""

from collections.abc import Hashable, Mapping
from typing import Any, Final

from foreshape.dims import current
from foreshape.graph import Graph, Node
from foreshape.types import Tensor

LOOK_BACK: Final = 6  # nodes; exporters repeat a mask's last few steps, not its whole history


class Numbering:
    def __init__(self, graph: Graph, types: Mapping[str, Any]) -> None:
        self._graph, self._types = graph, types
        self._numbers: dict[Hashable, int] = {}
        self._found: dict[tuple[str, int], Hashable] = {}

    def of_node(self, node: Node, depth: int = LOOK_BACK) -> Hashable:
        """Equal for nodes with equal outputs."""
        call = node.call
        if call.operator is None or call.operator.random or call.bodies or not self._graph.is_functional:
            return node
        recipe = (call, *[self.of_tensor(name, depth - 1) for name in node.inputs])
        return self._numbers.setdefault(recipe, len(self._numbers))

    def of_tensor(self, name: str, depth: int = LOOK_BACK) -> Hashable:
        tensor = self._types[name]
        if isinstance(tensor, Tensor) and tensor.value is not None:
            return self._settled(tensor)
        node = self._graph.producers.get(name)
        if node is None or depth <= 0:
            return name
        if (name, depth) not in self._found:
            if self._changes_nothing(node, tensor):
                self._found[name, depth] = self.of_tensor(node.inputs[0], depth)
            else:
                self._found[name, depth] = self.of_node(node, depth), node.outputs.index(name)
        return self._found[name, depth]

    def _changes_nothing(self, node: Node, output: object) -> bool:
        if node.call.operator is None or not node.call.operator.recasts:
            return False
        source = self._types[node.inputs[0]]
        return (
            isinstance(source, Tensor)
            and source.shape is not None
            and self._settled(source) is self._settled(output)
        )

    def _settled(self, tensor: Any) -> object:
        return tensor.map(current().facts.simplify)
