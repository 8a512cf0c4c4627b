"""Drop nodes whose output is their first input."""

from collections.abc import Callable
from typing import Final

from foreshape.dims import equal, proves
from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft


def drop_no_op(draft: Draft, node: Node) -> bool:
    is_idle = _TESTS.get(node.call.name)
    if is_idle is None or len(node.outputs) != 1 or not is_idle(draft, node):
        return False
    draft.replace(node.outputs[0], node.inputs[0])
    return True


def _keeps_shape(draft: Draft, node: Node) -> bool:
    return have_one_shape(draft, node.inputs[0], node.outputs[0])


def have_one_shape(draft: Draft, first: str, second: str) -> bool:
    before, after = draft.tensor(first).shape, draft.tensor(second).shape
    if before is None or after is None or len(before) != len(after):
        return False
    return all(proves(equal(*sizes)) for sizes in zip(before, after))


def _keeps_dtype(draft: Draft, node: Node) -> bool:
    before, after = draft.tensor(node.inputs[0]), draft.tensor(node.outputs[0])
    return before.dtype == after.dtype and before.dtype in _PLAIN_DTYPES


def _slices_all(draft: Draft, node: Node) -> bool:
    """A negative step keeps the shape too."""
    steps = draft.tensor(node.inputs[4]).value if any(node.inputs[4:]) else ()
    return (
        steps is not None
        and all(type(step) is int and step > 0 for step in steps)
        and _keeps_shape(draft, node)
    )


def _pads_nothing(draft: Draft, node: Node) -> bool:
    pads = draft.tensor(node.inputs[1]).value if len(node.inputs) > 1 else node.call.attributes.get("pads")
    return pads is not None and set(pads) <= {0}


def _keeps_order(_: Draft, node: Node) -> bool:
    order = node.call.attributes.get("perm")
    return bool(order) and order == tuple(range(len(order or ())))


# A cast between two of one 8-bit float type may saturate.
_PLAIN_DTYPES: Final = frozenset(
    ["bool", "string", "bfloat16", *[f"float{bits}" for bits in (16, 32, 64)]]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
_TESTS: Final[dict[str, Callable[[Draft, Node], bool]]] = {
    "Identity": lambda _, node: True,
    "Concat": lambda _, node: len(node.inputs) == 1,
    "Pad": _pads_nothing,
    "Slice": _slices_all,
    "Transpose": _keeps_order,
    **dict.fromkeys(("Cast", "CastLike"), _keeps_dtype),
    **dict.fromkeys(("Expand", "Flatten", "Reshape", "Split", "Squeeze", "Tile"), _keeps_shape),
}
