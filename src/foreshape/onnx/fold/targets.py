"""Give Expand and Slice constants in place of computed sizes."""

from collections.abc import Callable
from typing import Any, Final

from foreshape.dims import at_least, proves
from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft

_PAST_THE_END: Final = 2**63 - 1


def fix_target(draft: Draft, node: Node) -> bool:
    fix = _FIXES.get(node.call.name)
    if fix is not None and not all(map(draft.is_constant, filter(None, node.inputs[1:]))):
        fix(draft, node)
    return False


def _fix_expand(draft: Draft, node: Node) -> None:
    """A 1 in the target leaves a size as it is."""
    before, after = draft.tensor(node.inputs[0]).shape, draft.tensor(node.outputs[0]).shape
    if before is not None and after is not None:
        padded = (1,) * (len(after) - len(before)) + before
        target = [1 if new == old else new for old, new in zip(padded, after)]
        if all(isinstance(size, int) for size in target):
            node.inputs = [node.inputs[0], draft.integers(target)]


def _fix_slice(draft: Draft, node: Node) -> None:
    """A bound that is a fixed way from the end of its axis is counted from there."""
    shape, inputs = draft.tensor(node.inputs[0]).shape, [*node.inputs, "", ""][:5]
    starts, ends, axes, steps = (draft.tensor(name).value if name else () for name in inputs[1:])
    if shape is None or axes is None or steps is None or draft.tensor(inputs[1]).dtype != "int64":
        return
    if not all(type(each) is int for each in (*axes, *steps)) or min(steps, default=1) < 1:
        return
    for position, bounds in ((1, starts), (2, ends)):
        fixed = [
            _from_the_end(bound, shape[axis]) for bound, axis in zip(bounds or (), axes or range(len(shape)))
        ]
        if bounds and all(isinstance(each, int) for each in fixed):
            inputs[position] = draft.integers(fixed)
    node.inputs = inputs[: len(node.inputs)]


def _from_the_end(bound: Any, size: Any) -> Any:
    if isinstance(bound, int):
        return bound
    if proves(at_least(bound, size)):
        return _PAST_THE_END
    return bound - size if isinstance(bound - size, int) and proves(at_least(bound, 0)) else bound


_FIXES: Final[dict[str, Callable[[Draft, Node], None]]] = {
    "Expand": _fix_expand,
    "Slice": _fix_slice,
}
