"""Put the branch that an If always takes in the place of the If."""

from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft


def inline_branches(draft: Draft) -> None:
    pending, draft.nodes = draft.nodes[::-1], []
    while pending:
        node = pending.pop()
        taken = _taken_branch(draft, node)
        if taken is None:
            draft.nodes.append(node)
            continue
        branch = node.call.attributes[taken]
        pending += draft.absorb(branch, draft.shared.bodies[branch])[::-1]
        for output, result in zip(node.outputs, branch.outputs):
            draft.replace(output, result)


def _taken_branch(draft: Draft, node: Node) -> str | None:
    if node.call.name != "If":
        return None
    taken = {(1,): "then_branch", (0,): "else_branch"}.get(draft.tensor(node.inputs[0]).value or ())
    return taken if taken and node.call.attributes[taken] in draft.shared.bodies else None
