"""Code reads data, or branches on a size that data decides: work it out, or take the user's word."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch

from foreshape.dims import Dim, Run, assume, equal, substitute, symbol
from foreshape.dims.expr import SIZE, VALUE, Atom
from foreshape.errors import ForeshapeError
from foreshape.torch.dry.errors import UnknownValue
from foreshape.torch.dry.evaluating import Data, evaluate
from foreshape.torch.dry.guards import Guards
from foreshape.torch.dry.recording import Recorder
from foreshape.torch.dry.sites import Line, user_line
from foreshape.types import Tensor
from foreshape.types.tensor import is_ordinary

MAX_COUNTED: Final = 1 << 16  # elements of a tensor that is handed to a rule whole


class Reader:
    def __init__(self, recorder: Recorder, values: Mapping[str, Any]) -> None:
        self._recorder, self._tape, self._values = recorder, recorder.tape, values
        self._measured: dict[Atom, int] = {}
        self._flags = 0
        self.input_names: dict[int, str] = {}
        self.guards = Guards(recorder, self._number_of, self.supplied)

    def data_of(self, index: int) -> Data | None:
        return evaluate(self._tape, index, self._number_of)

    def read(self, indices: Sequence[int], compute: Callable[..., Any]) -> Any:
        """`compute` of the real tensors."""
        found = [] if Line(*user_line()).answers(self._values) else [*map(self.data_of, indices)]
        data = [each for each in found if each is not None]
        if len(data) < len(indices):
            return self.supplied(f"the value of a {self._tape.types[indices[0]]}")
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            value = compute(*[each.tensor for each in data])
        self._qualify(value, data)
        return value

    def supplied(self, what: str) -> Any:
        line = Line(*user_line())
        for value in line.answers(self._values):
            self._assume(f"{what}, read at {line}, is {value!r}, as supplied")
            return value
        raise UnknownValue(
            f"the code reads {what} at {line}, and a dry run cannot know it: it comes from weights, "
            f"inputs or chance.\nSupply it with values={{{line.short!r}: ...}}, in dry_run or fs.infer."
        )

    def _qualify(self, value: Any, data: Sequence[Data]) -> None:
        """Say what a value that was read rests on."""
        inputs = sorted({self.input_names[index] for each in data for index in each.inputs})
        symbols = sorted({s for each in data for s in each.symbols}, key=str)
        if inputs:
            shown = f" is {value}," if isinstance(value, int | float) else " is"
            line = Line(*user_line())
            self._assume(f"the value read at {line}{shown} as in the example of {', '.join(inputs)}")
        if not isinstance(value, bool):
            for each in symbols:
                self.guards.pin(each.expr, "the code reads a value here that follows from this size")
        elif symbols and not inputs:
            flag = symbol(f"flag{self._flags}", VALUE)
            self._flags += 1
            sizes = ", ".join(f"{each}={self._number_of(each)}" for each in symbols)
            self.guards.keep(equal(flag, int(value)), f"the code reads {flag} here, and follows {sizes}")

    def _assume(self, statement: str) -> None:
        self._recorder.run.node = self._recorder.here()
        assume(statement)

    def counted(self, index: int, *, exactly: bool) -> Tensor:
        """A type with all its elements, if they are at hand. With `exactly`, not by hints or examples."""
        held = self._tape.types[index]
        data = None if held.value is not None and not held.is_symbolic else self.data_of(index)
        if data is None or data.tensor.numel() > MAX_COUNTED or (exactly and (data.inputs or data.symbols)):
            return held if exactly else held.map(self._at_hints)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            elements = [each + 0 for each in data.tensor.reshape(-1).tolist()]
            if data.tensor.is_complex() or not all(map(is_ordinary, elements)):
                return held
            return Tensor(held.dtype, data.tensor.shape, elements, device=held.device)

    def _at_hints(self, size: Dim) -> Dim:
        return substitute(size, self.guards.sample())

    def _number_of(self, size: Atom) -> int | None:
        if size.kind == SIZE:
            return self.guards.sample().get(size.name)
        if size not in self._measured:
            self._measure(size)
        return self._measured.get(size)

    def _measure(self, size: Atom) -> None:
        """Ask again the rule that made the unknown, now with the elements that its inputs have at the hints."""
        tape, run = self._tape, self._recorder.run
        made = run.unknowns.get(size.name)
        for position in [position for position, node in tape.marks.items() if made and node is made.node]:
            call, inputs, first, _ = tape.steps[position]
            given = [self.counted(each, exactly=False) for each in inputs]
            try:
                with Run():
                    result = call.map(self._at_hints).infer(given)
            except ForeshapeError:
                return
            for held, found in zip(tape.types[first:], [result] if type(result) is Tensor else result):
                for formula, number in zip(held.dims, found.dims):
                    if formula is size.expr and isinstance(number, int):
                        self._measured[size] = number
