"""Spell a Reshape with constants, and a chain of nodes that only regroup axes as one node."""

from typing import Any, Final

from foreshape.dims import at_least, proves
from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft
from foreshape.onnx.fold.no_ops import have_one_shape
from foreshape.types import Shape

_COPY, _INFER = 0, -1
_FIRST_WITH_TARGET_AS_INPUT: Final = 5
_FIRST_WITH_AXES_AS_INPUT: Final = 13
_REGROUPING: Final = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})


class Reshaper:
    """A step for one sweep."""

    def __init__(self) -> None:
        self._roots: dict[str, str] = {}  # the tensor that each chain began with

    def __call__(self, draft: Draft, node: Node) -> bool:
        if node.call.name not in _REGROUPING or draft.shared.opset < _FIRST_WITH_TARGET_AS_INPUT:
            return False
        source, output = node.inputs[0], node.outputs[0]
        root = self._roots[output] = self._roots.get(source, source)
        if draft.tensor(output).value is not None or draft.tensor(output).shape is None:
            return False
        if root != source and have_one_shape(draft, root, output):
            draft.replace(output, root)
            return True
        if not (root != source and _respell(draft, node, root)) and _needs_spelling(draft, node):
            _respell(draft, node, source)
        return False


def _needs_spelling(draft: Draft, node: Node) -> bool:
    """onnxruntime runs a -1 beside a true 0, but will not load a model in which it can see one."""
    if node.call.name != "Reshape":
        return False
    is_ambiguous = _allows_zero(node) and {0, _INFER} <= set(draft.tensor(node.inputs[1]).value or ())
    return is_ambiguous or not draft.is_constant(node.inputs[1])


def _allows_zero(node: Node) -> bool:
    return bool(node.call.attributes.get("allowzero"))


def _respell(draft: Draft, node: Node, source: str) -> bool:
    """Have the node make its output from `source` and constants, if that can be done."""
    before, after = draft.tensor(source).shape, draft.tensor(node.outputs[0]).dims
    target = [_spelled(after, axis, before or ()) for axis in range(len(after))]
    added = before is not None and _ones_added(before, after)
    if added and node.call.name == "Unsqueeze":
        _become_with_axes(draft, node, "Unsqueeze", source, added)
    elif _INFER not in target or (
        target.count(_INFER) == 1 and _can_infer(draft, node, target.index(_INFER))
    ):
        _become(draft, node, "Reshape", source, draft.integers(target))
    elif _allows_zero(node) and all(isinstance(size, int) for size in after):
        _become(draft, node, "Reshape", source, draft.integers(after), allowzero=1)
    elif added:
        _become_with_axes(draft, node, "Unsqueeze", source, added)
    elif before is not None and (dropped := _ones_added(after, before)):
        _become_with_axes(draft, node, "Squeeze", source, dropped)
    else:
        return False
    return True


def _spelled(after: Shape, axis: int, before: Shape) -> int:
    size = after[axis]
    if isinstance(size, int) and size > 0:
        return size
    return _COPY if before[axis : axis + 1] == (size,) else _INFER


def _can_infer(draft: Draft, node: Node, inferred: int) -> bool:
    """A -1 is refused beside a size of 0, so the original must never run with one there."""
    stated = draft.tensor(node.inputs[1]).value if node.call.name == "Reshape" else None
    if stated and stated[inferred] == _INFER and not _allows_zero(node):
        return True
    sizes = enumerate(draft.tensor(node.outputs[0]).dims)
    return all(axis == inferred or proves(at_least(size, 1)) for axis, size in sizes)


def _ones_added(short: Shape, long: Shape) -> tuple[int, ...]:
    """Where axes of size 1 go into one shape to give the other; nowhere, if more than that parts them."""
    rest, added = list(short), []
    for axis, size in enumerate(long):
        if rest[:1] == [size]:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return ()
    return () if rest else tuple(added)


def _become_with_axes(draft: Draft, node: Node, op_type: str, source: str, axes: tuple[int, ...]) -> None:
    if draft.shared.opset >= _FIRST_WITH_AXES_AS_INPUT:
        _become(draft, node, op_type, source, draft.integers(axes))
    else:
        _become(draft, node, op_type, source, axes=axes)


def _become(draft: Draft, node: Node, op_type: str, *inputs: str, **attributes: Any) -> None:
    """The node keeps its name and its notes."""
    new = draft.make_node(op_type, inputs, node.outputs[0], **attributes)
    node.call, node.inputs, node.source.op_type = new.call, new.inputs, op_type
    del node.source.attribute[:]
    node.source.attribute.extend(new.source.attribute)
