"""Keep the first of the nodes that compute the same thing."""

from collections.abc import Hashable
from typing import Final

from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft
from foreshape.types import FLOATS

# Runtimes find a quantised operator by the pair of these around it, so each keeps its own.
QUANTISERS: Final = frozenset(
    domain + name for domain in ("", "com.microsoft::") for name in ("QuantizeLinear", "DequantizeLinear")
)


class Merger:
    """A step for one sweep. Nodes are the same if their formulas are, or their operators and inputs."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, Node] = {}

    def __call__(self, draft: Draft, node: Node) -> bool:
        key = _key(draft, node)
        first = node if key is None else self._firsts.setdefault(key, node)
        if first is node:
            return False
        for old, new in zip(node.outputs, first.outputs):
            draft.replace(old, new)
        return True


def _key(draft: Draft, node: Node) -> Hashable:
    call = node.call
    if call.operator is None or call.operator.random or call.name in QUANTISERS:
        return None
    output = draft.tensor(node.outputs[0]) if node.outputs else None
    if output is None or draft.types.get(node.outputs[0]) is not output:  # old opsets cannot copy a sequence
        return None
    if len(node.outputs) == 1 and output.value is not None and output.dtype not in FLOATS:
        return output
    return None if call.bodies else (call, *node.inputs, *map(bool, node.outputs))
