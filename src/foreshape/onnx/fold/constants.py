"""Replace a node by its outputs, where the rules know them or a back end can compute them."""

from collections import Counter
from collections.abc import Callable
from typing import Final

from onnx import TensorProto

from foreshape.engine.back_ends import Arrays, compute, to_array
from foreshape.graph import Node
from foreshape.onnx.fold.draft import Draft
from foreshape.onnx.fold.merging import QUANTISERS
from foreshape.onnx.weights import is_left_in_file
from foreshape.types import BITS, MAX_CARRIED, Tensor

MAX_COMPUTED_BYTES: Final = 512 << 20  # of all new constants together, since they are held in memory
_STRING_BITS: Final = 256  # a guess, for the budget alone


class Budget:
    """`growth` is how many bytes the outputs of one node may add to the model."""

    def __init__(self, growth: int) -> None:
        self.growth, self.left = growth, MAX_COMPUTED_BYTES


class ConstantFolder:
    """A step for one sweep."""

    def __init__(self, draft: Draft, budget: Budget, progress: Callable[[str], None]) -> None:
        self._budget, self._progress = budget, progress
        self._readers = Counter(name for node in draft.nodes for name in node.inputs)
        self._readers.update(draft.graph.outputs)

    def __call__(self, draft: Draft, node: Node) -> bool:
        outputs = [draft.tensor(name) for name in node.outputs]
        if outputs and all(each.value is not None and not each.is_symbolic for each in outputs):
            arrays: Arrays | None = None if _unpacks(draft, node) else list(map(to_array, outputs))
        else:
            arrays = self._computed(draft, node, outputs)
        for name, array in zip(node.outputs, arrays or ()):
            if name:
                draft.define(name, array)
        return bool(arrays)

    def _computed(self, draft: Draft, node: Node, outputs: list[Tensor]) -> Arrays | None:
        operator = node.call.operator
        if operator is None or operator.random or node.call.bodies:
            return None
        if not all(map(draft.is_constant, filter(None, node.inputs))) or _unpacks(draft, node):
            return None
        made = [each for name, each in zip(node.outputs, outputs) if name]
        if not all(each.is_exact and not each.formulas for each in made):
            return None
        cost = sum(map(_bytes, made))
        if cost > min(self._budget.growth + self._freed(draft, node), self._budget.left):
            return None
        self._progress(f"computing {node}")
        inputs = [draft.array(name) if name else None for name in node.inputs]
        if any(name and each is None for name, each in zip(node.inputs, inputs)):
            return None
        self._budget.left -= cost
        return compute(node, inputs, outputs)

    def _freed(self, draft: Draft, node: Node) -> int:
        """The bytes that leave the model's file with this node."""
        own = [name for name in node.inputs if name in draft.constants and self._readers[name] == 1]
        return sum(_bytes(draft.tensor(name)) for name in own if not _is_external(draft, name))


def _is_external(draft: Draft, name: str) -> bool:
    stored = draft.shared.stored.get(name)
    return stored is not None and stored.data_location == TensorProto.EXTERNAL and not is_left_in_file(stored)


def _bytes(tensor: Tensor) -> int:
    assert isinstance(tensor.count, int)
    return tensor.count * BITS.get(tensor.dtype, _STRING_BITS) // 8


def _unpacks(draft: Draft, node: Node) -> bool:
    """Whether it turns a weight that is stored small into a wider one."""
    if node.call.name in QUANTISERS:
        return True
    if node.call.name in ("Shape", "Size"):
        return False
    widest = max((BITS.get(draft.tensor(name).dtype, 0) for name in node.outputs), default=0)
    for name in filter(draft.is_constant, node.inputs):
        weight = draft.tensor(name)
        bits = BITS.get(weight.dtype, widest)
        if (
            weight.dtype != "bool"
            and bits < widest
            and (bits <= 8 or (bits == 16 and weight.count > MAX_CARRIED))
        ):
            return True
    return False
