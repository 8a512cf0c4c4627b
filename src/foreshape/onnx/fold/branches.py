"""Put the branch that an If always takes in the place of the If, and go round a Loop that takes no turn."""

from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft
from foreshape.onnx.reading import OnnxGraph


def inline_branches(draft: Draft) -> None:
    pending, draft.nodes = draft.nodes[::-1], []
    while pending:
        node = pending.pop()
        branch = _taken_branch(draft, node) if node.call.name == "If" else None
        if branch is None:
            draft.nodes.append(node)
            continue
        pending += draft.absorb(branch, draft.shared.bodies[branch])[::-1]
        for output, result in zip(node.outputs, branch.outputs):
            draft.replace(output, result)


def _taken_branch(draft: Draft, node: Node) -> OnnxGraph | None:
    sides: list[OnnxGraph] = [node.call.attributes[name] for name in ("else_branch", "then_branch")]
    (condition,) = draft.tensor(node.inputs[0]).value or (None,)
    if isinstance(condition, int):
        sides = [sides[condition]]
    elif any(draft.tensor(name).formulas for name in node.inputs):
        return None
    # On fixed sizes a runtime can see that a branch cannot run, and would refuse to load the model.
    possible = [side for side in sides if side in draft.shared.bodies]
    return possible[0] if len(possible) == 1 else None


def skip_idle_loop(draft: Draft, node: Node) -> bool:
    """Its state comes out as it went in. The node stays while anything reads its stacked outputs."""
    if node.call.name != "Loop":
        return False
    trips, condition, *state = [*node.inputs[: len(node.source.input)], "", ""]
    (limit,) = draft.tensor(trips).value or (None,)
    if (isinstance(limit, int) and limit <= 0) or draft.tensor(condition).value == (0,):
        for position, initial in enumerate(filter(None, state)):
            if draft.tensor(initial).shape is not None:
                draft.detach(node, position, initial)
    return False
