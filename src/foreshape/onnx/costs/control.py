"""How often the bodies of functions, If, Loop, Scan and SequenceMap run."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from foreshape.analyses.schedule import Entry
from foreshape.analyses.schedule.amounts import bounds_of
from foreshape.analyses.schedule.repeats import branches
from foreshape.dims import Dim, Expr, current, unknown
from foreshape.engine.body import Body
from foreshape.errors import ShapeError, Undecided
from foreshape.graph import Graph, Node
from foreshape.onnx.calls import FunctionCall, OnnxCall
from foreshape.types import Sequence as SequenceType
from foreshape.types import Shape, Tensor, Type

_Types = Mapping[str, Type]


def entries_of(node: Node, types: _Types, bodies: Mapping[Graph, _Types]) -> Sequence[Entry]:
    """Empty where the node is no control flow that could be inferred."""
    call = node.call
    if isinstance(call, FunctionCall):
        return [Entry.of(body, node.inputs) for body in call.bodies if body in bodies]
    if call.name == "If":
        sides: list[Any] = [call.attributes.get(name) for name in ("then_branch", "else_branch")]
        flag = _scalar(types.get(node.inputs[0]))
        return branches(flag, *[Entry.of(side) if side in bodies else None for side in sides])
    if call.name not in ("Loop", "Scan", "SequenceMap") or call.operator is None:
        return ()
    assert isinstance(call, OnnxCall)
    body, inputs = call.bodies[0], node.inputs[: len(node.inputs) - len(call.captures)]
    try:
        turns = _turns(node, inputs, types)
    except (Undecided, ShapeError):
        return ()
    if body not in bodies:
        return [Entry(Graph({}, {}, [], []), {}, 0, is_loop=True)] if turns == 0 else ()
    if call.name != "Loop":
        has_lengths = call.name == "Scan" and call.version < 9
        return [Entry.of(body, inputs[has_lengths:])._replace(times=turns, is_loop=True)]
    index = _scalar(bodies[body][next(iter(body.inputs))])
    # The state lives in the outputs, which each turn overwrites.
    entry = Entry.of(body, ["", "", *node.outputs[: max(len(inputs) - 2, 0)]])
    counter = index if type(index) is Expr else None
    return [entry._replace(times=turns, is_loop=True, counter=counter, has_test=True)]


def _scalar(each: Type | None) -> Dim | None:
    return each.value[0] if isinstance(each, Tensor) and each.value else None


def _turns(node: Node, inputs: Sequence[str], types: _Types) -> Dim:
    call: Any = node.call
    given: list[Any] = [types.get(name) for name in inputs]
    if call.name == "SequenceMap":
        if not isinstance(given[0], SequenceType):
            raise Undecided("the sequence is unknown")
        return given[0].length
    if call.name == "Scan":
        scanned: Shape = given[-call.attributes["num_scan_inputs"]].dims
        return (
            scanned[0] * scanned[1]
            if call.version < 9
            else scanned[call.attributes.get("scan_input_axes", [0])[0]]
        )
    for name in node.outputs[max(len(inputs) - 2, 0) :]:
        if isinstance(stack := types.get(name), Tensor) and stack.shape:
            return stack.shape[0]
    return _counted_turns(node, given, {name: types[name] for name in call.captures})


def _counted_turns(node: Node, inputs: Sequence[Type | None], captured: _Types) -> Dim:
    """With no stacked output to tell, the rule is asked again for one more: the index of each turn."""
    assert node.call.operator is not None
    counted, run = copy(node.call.bodies[0]), current()
    counted.outputs = [*counted.outputs, next(iter(counted.inputs))]
    is_outer = run.mark()
    with run.apart():
        stack = node.call.operator.rule(*inputs, body=Body(counted, captured), outputs=len(node.outputs) + 1)[
            -1
        ]
        turns: Dim = stack.dims[0] if stack.shape else 0
        low, high = bounds_of(turns, run.facts)
    return (
        turns if is_outer(turns) else unknown("data decides when a loop stops", "turns", low=low, high=high)
    )
