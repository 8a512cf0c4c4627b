"""Leave alone all that feeds a Loop which may take no turn, and stacks outputs.

onnxruntime makes up the shape of an empty stack from what it can infer, and folding helps it to infer.
"""

from collections.abc import Mapping

from foreshape.graph import Call, Node
from foreshape.onnx.fold.draft import Draft, live_nodes
from foreshape.types import ANYTHING, Tensor, Type


def seal_idle_stacks(draft: Draft) -> None:
    """No pass touches a node whose operator is nameless and whose outputs are unknown."""
    nodes = draft.nodes
    loops = [node for node in nodes if node.call.bodies and _may_stack_nothing(node, draft.types, draft)]
    for node in live_nodes(nodes, [name for loop in loops for name in loop.outputs]) if loops else ():
        sealed = Call("", None, {}, len(node.outputs))
        sealed.bodies, node.call = node.call.bodies, sealed
        draft.types.update(dict.fromkeys(filter(None, node.outputs), ANYTHING))


def _may_stack_nothing(node: Node, types: Mapping[str, Type], draft: Draft) -> bool:
    """Whether it is such a Loop, or holds one. A cautious walk gives such a stack no rank."""
    if node.call.name == "Loop":
        stacks = [types[name] for name in node.outputs[max(len(node.source.input) - 2, 0) :] if name]
        if any(isinstance(each, Tensor) and each.shape is None for each in stacks):
            return True
    bodies = draft.shared.bodies
    return any(
        _may_stack_nothing(inner, bodies[body], draft)
        for body in node.call.bodies
        if body in bodies
        for inner in body.nodes
    )
