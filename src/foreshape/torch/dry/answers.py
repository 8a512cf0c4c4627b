"""Ask the rules about one call, once, and keep all that is needed to answer it again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch._ops import OpOverload

from foreshape.dims import assume
from foreshape.torch.calls import AtenCall, aliasing, aten_call, flat_outputs, tensors_in
from foreshape.torch.dry.tensors import Form, form_of
from foreshape.torch.signatures import signature_of
from foreshape.types import Tensor

_aten: Final = torch.ops.aten


class Output(NamedTuple):
    held: Tensor
    form: Form
    source: int | None  # the position, among the tensors given, of the one whose memory it uses
    is_source: bool  # it is that very tensor, overwritten


class Answer(NamedTuple):
    call: AtenCall
    result: Any  # as the operator returns it, with types for tensors
    outputs: Sequence[Output]
    written: Sequence[int]  # positions among the tensors given


def answer_of(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Answer:
    """`args`, `kwargs` and `result` hold types for tensors."""
    signature, aliases = signature_of(func), aliasing(func)
    whole, keywords = signature.complete(args, kwargs)
    places = list(_places([*whole, *keywords.values()]))
    returns = result if len(aliases.outputs) > 1 else [result]
    outputs = []
    for returned, argument in zip(returns, aliases.outputs):
        sources = () if argument is None else places[argument]
        for i, held in enumerate(flat_outputs(returned)):
            source = sources[min(i, len(sources) - 1)] if sources else None
            outputs.append(Output(held, form_of(held), source, argument in aliases.written))
    arguments = aliases.written
    if func is _aten.native_batch_norm.default and whole[5]:
        arguments = (3, 4)  # the running statistics, though no schema says so
    elif func is _aten._amp_foreach_non_finite_check_and_unscale_.default:
        assume("the gradients are finite, so the scaler takes its step")
        arguments = (0,)
    written = [position for argument in arguments for position in places[argument]]
    return Answer(aten_call(func, args, kwargs, len(outputs)), result, outputs, written)


def _places(arguments: Sequence[Any]) -> Iterator[range]:
    start = 0
    for each in arguments:
        count = len(tensors_in([each]))
        yield range(start, start + count)
        start += count
