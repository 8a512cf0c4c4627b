"""Compute each size from its formula, where that takes no more nodes than the model spent on it."""

from typing import Final

from foreshape.graph import Node
from foreshape.onnx.fold.building import Builder
from foreshape.onnx.fold.draft import Draft, live_nodes
from foreshape.types import Tensor

_FIRST_WITH_INTEGER_ARITHMETIC: Final = 7
_LOOK_BACK: Final = 32  # nodes; no formula is worth more


def rebuild_sizes(draft: Draft) -> None:
    if draft.shared.opset >= _FIRST_WITH_INTEGER_ARITHMETIC:
        draft.sweep(_Rebuilder(draft))


def _is_size(tensor: Tensor) -> bool:
    return tensor.value is not None and tensor.dtype == "int64" and tensor.rank <= 1


class _Rebuilder:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._builder = draft, Builder(draft)
        others = [
            node for node in draft.nodes if not all(_is_size(draft.tensor(each)) for each in node.outputs)
        ]
        self._wanted = {name for node in others for name in node.inputs}.union(draft.outputs)
        self._staying = set(live_nodes(others, draft.outputs))  # however the sizes are computed
        self._producers = {name: node for node in draft.nodes for name in node.outputs if name}
        for name in map(draft.shared.resolve, draft.given):
            self._builder.offer(name)

    def __call__(self, draft: Draft, node: Node) -> bool:
        if node in self._staying:
            for name in node.outputs:
                self._builder.offer(name)
            return False
        for position, name in enumerate(node.outputs):
            tensor = draft.tensor(name)
            if name in self._wanted and _is_size(tensor):
                spent = self._spent_on(node)
                if built := self._builder.build(tensor, min(len(spent), _LOOK_BACK)):
                    draft.detach(node, position, built)
                else:
                    self._keep(spent)
                    break
        return False

    def _spent_on(self, node: Node) -> list[Node]:
        """The nodes that would stay only for the sake of this one, or the nearest of them."""
        spent = [node]
        for each in spent:
            for name in each.inputs if len(spent) <= _LOOK_BACK else ():
                feeder = self._producers.get(name)
                if feeder is not None and feeder not in self._staying and feeder not in spent:
                    spent.append(feeder)
        return spent

    def _keep(self, nodes: list[Node]) -> None:
        self._staying.update(nodes)
        for node in reversed(nodes):
            for name in node.outputs:
                self._builder.offer(name)
