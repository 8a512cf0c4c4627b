"""Which sizes among a node's inputs one size among its outputs comes from.

The walk records none of this. Formulas tell by their symbols; for a number, the rule is run again with a
marker in place of each size, and the markers that come out are its sources.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foreshape.dims import Dim, Expr, Run, symbol, symbols_of
from foreshape.engine.calling import apply_rule
from foreshape.engine.inference import Inference
from foreshape.errors import ForeshapeError
from foreshape.graph import Node
from foreshape.types import INTEGER_RANGES, MAX_CARRIED, Tensor, Type


class Place(NamedTuple):
    """An axis of a tensor, or one of the elements of a small one."""

    tensor: str
    position: int
    is_element: bool = False

    def __str__(self) -> str:
        return f'{"element" if self.is_element else "axis"} {self.position} of "{self.tensor}"'


class Sources:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def size_at(self, place: Place) -> Dim:
        size = _sizes(self._type_of(place.tensor), place.is_element)[place.position]
        return self._inference.run.facts.simplify(size)

    def of(self, place: Place, node: Node) -> list[Place]:
        """`node` makes the place's tensor. A source of the very same size comes alone."""
        size = self.size_at(place)
        found = [each for name in dict.fromkeys(node.inputs) for each in self._places(name)]
        if isinstance(size, Expr):
            found = [each for each in found if not size.symbols.isdisjoint(symbols_of(self.size_at(each)))]
            same = [each for each in found if self.size_at(each) == size]
            return same[:1] or self._marked(place, node) or found
        if not node.call.bodies:
            found = self._marked(place, node)
            return [each for each in found if self.size_at(each) == size][:1] or found
        return []

    def _type_of(self, name: str) -> Type | None:
        found = self._inference.types.get(name)
        if isinstance(found, Tensor) and found.value is None:
            return self._inference.type_with_value(name)
        return found

    def _places(self, name: str) -> Iterator[Place]:
        each = self._type_of(name)
        for is_element in (True, False):
            yield from (Place(name, i, is_element) for i in range(len(_sizes(each, is_element))))

    def _marked(self, place: Place, node: Node) -> list[Place]:
        """Shapes are marked all at once. Values go one input at a time, since an axis must stay a number."""
        if node.call.operator is None or node.call.bodies:
            return []
        inputs = [self._type_of(name) for name in node.inputs]
        valued = [i for i, each in enumerate(inputs) if _sizes(each, True)]
        trials = [{i: True} for i in valued] + [{i: False for i in range(len(inputs)) if i not in valued}]
        found = [each for trial in trials for each in _try(place, node, inputs, trial)]
        return list(
            dict.fromkeys(found or _try(place, node, inputs, dict.fromkeys(range(len(inputs)), False)))
        )


def _sizes(each: Type | None, elements: bool) -> Sequence[Dim]:
    if not isinstance(each, Tensor):
        return ()
    if not elements:
        return each.shape or ()
    return (
        each.value if each.value and each.dtype in INTEGER_RANGES and len(each.value) <= MAX_CARRIED else ()
    )


def _try(place: Place, node: Node, inputs: list[Type | None], marking: dict[int, bool]) -> list[Place]:
    """`marking` says of each input to mark whether that is its elements, or its shape."""
    markers: dict[Expr, Place] = {}

    def mark(name: str, sizes: Sequence[Dim], is_element: bool) -> Iterator[Dim]:
        for position, size in enumerate(sizes):
            if is_element and isinstance(size, int) and size <= 0:  # such as -1 for "what is left"
                yield size
            else:
                markers[marker := symbol(f"\0{len(markers)}")] = Place(name, position, is_element)
                yield marker

    marked = list(inputs)
    for i, is_element in marking.items():
        each = inputs[i]
        if isinstance(each, Tensor) and each.shape is not None:
            sizes = mark(node.inputs[i], _sizes(each, is_element), is_element)
            marked[i] = Tensor(each.dtype, each.shape, sizes) if is_element else Tensor(each.dtype, sizes)
    with Run() as run:
        run.declare(markers)
        try:
            output = apply_rule(node.call, marked)[list(node.outputs).index(place.tensor)]
        except ForeshapeError:
            return []
    outcome = _sizes(output, place.is_element)[place.position : place.position + 1]
    symbols = {each.expr for size in outcome for each in symbols_of(size)}
    return [source for marker, source in markers.items() if marker in symbols]
