"""Operators that work in place change every view of a tensor, so no view may keep its known elements."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Final, NamedTuple

import torch

from foreshape.graph import Call, Graph
from foreshape.torch.calls import Slot
from foreshape.torch.program.calls import OverloadCall, ProgramCall, forgotten, without_rule
from foreshape.torch.program.steps import leaves
from foreshape.types import Tensor

_MAY_RETURN_AN_INPUT: Final = frozenset({"aten::type_as.default", "aten::einsum.default"})


class _Effect(NamedTuple):
    """By position among the node's inputs."""

    shared: Sequence[int]  # the outputs may share memory with these
    written: Sequence[int]


def writes(call: Call) -> bool:
    """Whether it may change the elements of an input."""
    if isinstance(call, OverloadCall):
        return bool(call.signature.aliasing.written) and torch.Tag.inplace_view not in call.overload.tags
    return call.operator is without_rule(call.name) or not all(body.is_functional for body in call.bodies)


def _effect(call: Any, input_count: int) -> _Effect:
    every = range(input_count)
    if not isinstance(call, OverloadCall):
        return _Effect(every if call.bodies or writes(call) else (), every if writes(call) else ())
    arguments = (*call.template[0], *call.template[1].values())
    owners = [place for place, each in enumerate(arguments) for leaf in leaves(each) if type(leaf) is Slot]
    outputs, written = call.signature.aliasing
    is_vague = (
        call.name in _MAY_RETURN_AN_INPUT
        or call.operator is without_rule(call.name)
        or torch.Tag.maybe_aliasing_or_mutating in call.overload.tags
    )
    return _Effect(
        every if is_vague else [i for i, owner in enumerate(owners) if owner in outputs],
        [i for i, owner in enumerate(owners) if owner in written] if writes(call) else (),
    )


def forget_overwritten(graph: Graph) -> None:
    """Make each node forget the elements of its outputs, if their memory is written later."""
    effects: dict[Call, _Effect] = {}
    parents: dict[str, str] = {}
    written: list[tuple[str, int]] = []

    def root(name: str) -> str:
        while name in parents:
            name = parents[name]
        return name

    for position, node in enumerate(graph.nodes):
        effect = effects.get(node.call) or effects.setdefault(node.call, _effect(node.call, len(node.inputs)))
        for place in effect.shared:
            source = root(node.inputs[place])
            parents.update({other: source for other in map(root, node.outputs) if other != source})
        for place in effect.written:
            written.append((node.inputs[place], position))
    last_writes = {root(name): position for name, position in written}
    twins: dict[Call, Call] = {}
    for position, node in enumerate(graph.nodes):
        for name in node.outputs:
            if last_writes.get(root(name), -1) > position and isinstance(node.call, ProgramCall):
                node.call = twins.get(node.call) or twins.setdefault(node.call, _forgetting(node.call))
                break
    for name, each in graph.constants.items():
        if type(each) is Tensor and each.value is not None and root(name) in last_writes:
            graph.constants[name] = forgotten(each)


def _forgetting(call: ProgramCall) -> Call:
    twin = copy(call)
    twin.forgets = not call.is_number
    return twin
