"""Make the nodes that compute a size, or a vector of sizes, from the tensors that are at hand."""

from itertools import groupby
from typing import Any, Final

from foreshape.dims import Dim, Expr, at_least, product, proves
from foreshape.dims.expr import QUOTIENT
from foreshape.onnx.fold.draft import Draft
from foreshape.types import Shape, Tensor

_FIRST_WITH_SHAPE_RANGE: Final = 15
_MEASURABLE: Final = frozenset({"bool", "float16", "float32", "float64", "int8", "int32", "int64", "uint8"})


class _OutOfReach(Exception):
    """A symbol has no source yet, or the formula takes too many nodes."""


class Builder:
    """Appends to the draft's nodes. It reads each size from the first tensor that was offered with it."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._holders: dict[Tensor, str] = {}  # by value
        self._shaped: dict[Shape, str] = {}
        self._axes: dict[Dim, tuple[str, int]] = {}
        self._made: list[Tensor] = []
        self._allowance = 0

    def offer(self, name: str) -> None:
        """This tensor is computed by now, and stays in the model."""
        tensor = self._draft.tensor(name)
        if tensor.value is not None:
            self._holders.setdefault(tensor, name)
        elif tensor.shape and tensor.dtype in _MEASURABLE and tensor.shape not in self._shaped:
            self._shaped[tensor.shape] = name
            for axis, size in enumerate(tensor.shape):
                self._axes.setdefault(size, (name, axis))

    def build(self, tensor: Tensor, allowance: int) -> str | None:
        """A tensor of this value; or None, with nothing added, if that takes more nodes than allowed."""
        self._made, self._allowance, start = [], allowance, len(self._draft.nodes)
        try:
            return self._vector(tensor.elements) if tensor.rank else self._size(tensor.item(), ())
        except _OutOfReach:
            del self._draft.nodes[start:]
            for each in self._made:
                self._holders.pop(each, None)
            return None

    def _vector(self, sizes: Shape) -> str:
        wanted = _vector_of(sizes)
        if not wanted.is_symbolic:
            return self._draft.integers(sizes)
        if wanted in self._holders:
            return self._holders[wanted]
        if sizes in self._shaped:
            return self._emit(wanted, "Shape", self._shaped[sizes])
        if len(sizes) == 1:
            return self._size(sizes[0], (1,))
        pieces: list[Shape] = []
        for is_fixed, group in groupby(sizes, lambda size: isinstance(size, int)):
            run = tuple(group)
            is_whole = is_fixed or run in self._shaped or _vector_of(run) in self._holders
            pieces += [run] if is_whole else [(size,) for size in run]
        return self._emit(wanted, "Concat", *map(self._vector, pieces), axis=0)

    def _size(self, size: Dim, shape: tuple[int, ...]) -> str:
        """One size, as a scalar or as a vector of one."""
        draft, wanted = self._draft, Tensor("int64", shape, [size])
        if isinstance(size, int):
            return draft.integers([size], shape)
        if wanted in self._holders:
            return self._holders[wanted]
        if other := self._holders.get(Tensor("int64", () if shape else (1,), [size])):
            return self._emit(wanted, "Reshape", other, draft.integers(shape))
        if size not in self._axes:
            op_type, left, right = _last_step(size)
            return self._emit(wanted, op_type, self._size(left, shape), self._size(right, shape))
        source, axis = self._axes[size]
        if shape and draft.shared.opset >= _FIRST_WITH_SHAPE_RANGE:
            return self._emit(wanted, "Shape", source, start=axis, end=axis + 1)
        whole = self._vector(draft.tensor(source).dims)
        return self._emit(wanted, "Gather", whole, draft.integers([axis], shape))

    def _emit(self, result: Tensor, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._allowance -= 1
        if self._allowance < 0:
            raise _OutOfReach
        draft = self._draft
        name = self._holders[result] = draft.shared.names.fresh("size")
        draft.types[name] = result
        draft.nodes.append(draft.make_node(op_type, inputs, name, **attributes))
        self._made.append(result)
        return name


def _vector_of(sizes: Shape) -> Tensor:
    return Tensor("int64", (len(sizes),), sizes)


def _last_step(size: Expr) -> tuple[str, Dim, Dim]:
    """An operator and two simpler operands that give the size."""
    if size.constant:
        return "Add", size - size.constant, size.constant
    monomial, factor = min(size.terms.items(), key=lambda term: term[1])
    bare = product([each.expr for each in monomial])
    if len(size.terms) > 1:
        rest = size - factor * bare
        return ("Add", rest, factor * bare) if factor > 0 else ("Sub", rest, -factor * bare)
    if factor != 1:
        return "Mul", bare, factor
    if len(monomial) > 1:
        return "Mul", monomial[0].expr, product([each.expr for each in monomial[1:]])
    if monomial[0].kind == QUOTIENT:  # Div truncates
        dividend, divisor = monomial[0].args
        if proves(at_least(dividend, 0)) and proves(at_least(divisor, 1)):
            return "Div", dividend, divisor
    raise _OutOfReach
