"""Give Reshape, Expand and Slice constants in place of computed sizes."""

from collections.abc import Callable
from typing import Any, Final

from foreshape.dims import at_least, proves
from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft
from foreshape.types import Shape

_COPY, _INFER = 0, -1
_PAST_THE_END: Final = 2**63 - 1
_FIRST_WITH_AXES_AS_INPUT: Final = 13


def fix_target(draft: Draft, node: Node) -> bool:
    fix = _FIXES.get(node.call.name)
    if fix is not None:
        is_computed = not all(map(draft.is_constant, filter(None, node.inputs[1:])))
        if is_computed or _is_ambiguous(draft, node):
            fix(draft, node)
    return False


def _is_ambiguous(draft: Draft, node: Node) -> bool:
    """onnxruntime runs a -1 beside a true 0, but will not load a model in which it can see one."""
    return bool(node.call.attributes.get("allowzero")) and {0, -1} <= set(
        draft.tensor(node.inputs[1]).value or ()
    )


def _fix_reshape(draft: Draft, node: Node) -> None:
    before, after = draft.tensor(node.inputs[0]).shape, draft.tensor(node.outputs[0]).shape
    if after is None:
        return
    target = [_spelled(after, axis, before or ()) for axis in range(len(after))]
    if _INFER not in target or (target.count(_INFER) == 1 and _can_infer(draft, node, target.index(_INFER))):
        _become(draft, node, "Reshape", draft.integers(target))
    elif node.call.attributes.get("allowzero") and all(isinstance(size, int) for size in after):
        _become(draft, node, "Reshape", draft.integers(after), allowzero=1)
    elif before is not None:
        if (added := _ones_added(before, after)) is not None:
            _become_with_axes(draft, node, "Unsqueeze", added)
        elif (dropped := _ones_added(after, before)) is not None:
            _become_with_axes(draft, node, "Squeeze", dropped)


def _spelled(after: Shape, axis: int, before: Shape) -> int:
    size = after[axis]
    if isinstance(size, int) and size > 0:
        return size
    return _COPY if before[axis : axis + 1] == (size,) else _INFER


def _can_infer(draft: Draft, node: Node, inferred: int) -> bool:
    """A -1 is refused beside a size of 0, so the original must never run with one there."""
    stated = draft.tensor(node.inputs[1]).value
    if stated and stated[inferred] == _INFER and not node.call.attributes.get("allowzero"):
        return True
    sizes = enumerate(draft.tensor(node.outputs[0]).dims)
    return all(axis == inferred or proves(at_least(size, 1)) for axis, size in sizes)


def _ones_added(short: Shape, long: Shape) -> tuple[int, ...] | None:
    """Where axes of size 1 go into one shape to give the other, if that is all that parts them."""
    rest, added = list(short), []
    for axis, size in enumerate(long):
        if rest[:1] == [size]:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if rest or not added else tuple(added)


def _become_with_axes(draft: Draft, node: Node, op_type: str, axes: tuple[int, ...]) -> None:
    if draft.shared.opset >= _FIRST_WITH_AXES_AS_INPUT:
        _become(draft, node, op_type, draft.integers(axes))
    else:
        _become(draft, node, op_type, axes=axes)


def _become(draft: Draft, node: Node, op_type: str, *arguments: str, **attributes: Any) -> None:
    """The node keeps its name and its notes."""
    new = draft.make_node(op_type, [node.inputs[0], *arguments], node.outputs[0], **attributes)
    node.call, node.inputs, node.source.op_type = new.call, new.inputs, op_type
    del node.source.attribute[:]
    node.source.attribute.extend(new.source.attribute)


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
    "Reshape": _fix_reshape,
    "Expand": _fix_expand,
    "Slice": _fix_slice,
}
