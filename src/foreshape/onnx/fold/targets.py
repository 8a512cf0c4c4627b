"""Give Expand and Slice constants in place of computed sizes."""

from typing import Final

from foreshape.dims import Dim, at_least, proves
from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft

_PAST_THE_END: Final = 2**63 - 1
_PAST_THE_FRONT: Final = -(2**63)
_GREATEST_INTS: Final = (2**31 - 1, _PAST_THE_END)


def fix_expand(draft: Draft, node: Node) -> bool:
    """A 1 in the target leaves a size as it is."""
    if node.call.name != "Expand" or draft.is_constant(node.inputs[1]):
        return False
    before, after = draft.tensor(node.inputs[0]).shape, draft.tensor(node.outputs[0]).shape
    if before is not None and after is not None:
        padded = (1,) * (len(after) - len(before)) + before
        target = [1 if new == old else new for old, new in zip(padded, after)]
        if all(isinstance(size, int) for size in target):
            node.inputs = [node.inputs[0], draft.integers(target)]
    return False


def fix_slice(draft: Draft, node: Node) -> bool:
    if node.call.name != "Slice" or len(node.inputs) < 3 or draft.tensor(node.inputs[1]).dtype != "int64":
        return False
    shape, inputs = draft.tensor(node.inputs[0]).shape, [*node.inputs, "", ""][:5]
    starts, ends, axes, steps = (draft.tensor(name).value if name else () for name in inputs[1:])
    if shape is None or axes is None or steps is None or not all(type(n) is int for n in (*axes, *steps)):
        return False
    cuts = list(zip([shape[axis] for axis in axes] or shape, steps or [1] * len(shape)))
    for position, stated, spell in ((1, starts, _spelled_start), (2, ends, _spelled_end)):
        fixed = tuple([spell(bound, *cut) for bound, cut in zip(stated or (), cuts)])
        if stated and fixed != stated and all(isinstance(each, int) for each in fixed):
            inputs[position] = draft.integers(fixed)
    node.inputs = inputs[: len(node.inputs)]
    return False


def _spelled_start(bound: Dim, size: Dim, step: int) -> Dim:
    """A bound that is a fixed way from the end of its axis is counted from there."""
    if isinstance(bound, int) or step < 0:
        return bound
    if proves(at_least(bound, size)):
        return _PAST_THE_END
    return bound - size if isinstance(bound - size, int) and proves(at_least(bound, 0)) else bound


def _spelled_end(bound: Dim, size: Dim, step: int) -> Dim:
    """Going backward, onnxruntime's kernel takes the greatest int for the front; its inference does not."""
    return _PAST_THE_FRONT if step < 0 and bound in _GREATEST_INTS else _spelled_start(bound, size, step)
