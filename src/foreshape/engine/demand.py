"""Find the value of a tensor when a rule needs it, and not before."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from foreshape.dims import current, product
from foreshape.dims.expr import UNKNOWN, VALUE
from foreshape.graph import Node
from foreshape.types import INTEGER_RANGES, MAX_CARRIED, Tensor

if TYPE_CHECKING:
    from foreshape.engine.walk import Walk

MAX_NEEDED: Final = 1 << 16  # the elements of one tensor that a rule may be given


class Demand:
    """Works back from a tensor through the nodes that carry values, then forward again with them."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._tried: set[str] = set()

    def supply(self, node: Node, positions: Sequence[int]) -> bool:
        """Look for the values of these inputs. False if there was none to look for."""
        limit = MAX_CARRIED if node.call.bodies else MAX_NEEDED  # a body is handed weights too
        lacking = [node.inputs[i] for i in positions if self._is_open(node.inputs[i], limit)]
        for name in lacking:
            self.resolve(name)
        return bool(lacking)

    def resolve_if_small(self, name: str) -> None:
        """For an output, whose consumers cannot ask."""
        if self._is_open(name, MAX_CARRIED):
            self.resolve(name, naming=False)

    def resolve(self, name: str, *, naming: bool = True) -> None:
        """Give the tensor a value, if it can have one. With `naming`, integers that are data get symbols."""
        stack = [name] if self._is_open(name, MAX_NEEDED) else []
        tried = self._tried if naming else set()
        while stack:
            top = stack[-1]
            node = self._carrier(top)
            if top not in tried:
                tried.add(top)
                if node is not None:
                    stack += [
                        each for each in node.inputs if each not in tried and self._is_open(each, MAX_CARRIED)
                    ]
                continue
            stack.pop()
            if self._is_open(top, MAX_NEEDED):
                self._evaluate(top, node, naming)

    def _is_open(self, name: str, limit: int) -> bool:
        """Whether it lacks a value, and is small enough to be given one."""
        tensor = self._walk.types[name]
        if not isinstance(tensor, Tensor) or tensor.value is not None or tensor.shape is None:
            return False
        count = current().facts.simplify(product(tensor.shape))
        return isinstance(count, int) and count <= limit

    def _carrier(self, name: str) -> Node | None:
        graph = self._walk.graph
        node = None if name in graph.constants else graph.producers.get(name)
        return node if node and node.call.operator and node.call.operator.carries else None

    def _evaluate(self, name: str, carrier: Node | None, naming: bool) -> None:
        walk = self._walk
        tensor = walk.settler.settle(walk.types[name])
        assert isinstance(tensor, Tensor)
        found = None
        if name in walk.graph.constants:
            array = walk.graph.load(name)
            found = None if array is None else Tensor.from_array(array)
        elif carrier is not None:
            found = walk.recompute(carrier)[carrier.outputs.index(name)]
        if isinstance(found, Tensor) and found.value is not None:
            walk.types[name] = found
        elif naming and tensor.dtype in INTEGER_RANGES and self._is_open(name, MAX_CARRIED):
            walk.types[name] = self._named(name, tensor)

    def _named(self, name: str, tensor: Tensor) -> Tensor:
        run = current()
        run.node = self._walk.graph.producers.get(name)
        count = tensor.count
        if not isinstance(count, int) or not all(isinstance(size, int) for size in tensor.dims):
            return tensor
        kind = UNKNOWN if tensor.dtype.startswith("u") else VALUE
        value = [run.mint(f'it is read from the data of "{name}"', "val", kind=kind) for _ in range(count)]
        return Tensor(tensor.dtype, tensor.shape, value)
