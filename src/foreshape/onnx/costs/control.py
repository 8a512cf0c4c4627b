"""How often the bodies of functions, If, Loop, Scan and SequenceMap run."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from foreshape.analyses.schedule import Entry
from foreshape.dims import Dim, Expr, choose, unequal, unknown
from foreshape.engine.body import Body
from foreshape.errors import ShapeError, Undecided
from foreshape.graph import Graph, Node
from foreshape.onnx.calls import FunctionCall, OnnxCall
from foreshape.types import Sequence as SequenceType
from foreshape.types import Tensor, Type

_Types = Mapping[str, Type]


def entries_of(node: Node, types: _Types, bodies: Mapping[Graph, _Types]) -> Sequence[Entry]:
    """Empty where the node is no control flow that could be inferred. A body that cannot run is left out."""
    call = node.call
    walked = [body for body in call.bodies if body in bodies]
    if isinstance(call, FunctionCall):
        return [Entry(body, _paired(body, node.inputs)) for body in walked]
    if call.name == "If":
        return _branches(node, types, walked)
    if call.name not in ("Loop", "Scan", "SequenceMap") or call.operator is None:
        return ()
    assert isinstance(call, OnnxCall)
    body, inputs = call.bodies[0], node.inputs[: len(node.inputs) - len(call.captures)]
    try:
        turns = _turns(node, inputs, types)
    except (Undecided, ShapeError):
        return ()
    if not walked:
        return [Entry(Graph({}, {}, [], []), {}, 0, is_loop=True)] if turns == 0 else ()
    if call.name != "Loop":
        return [
            Entry(
                body, _paired(body, inputs[call.version < 9 and call.name == "Scan" :]), turns, is_loop=True
            )
        ]
    index = _scalar(bodies[body][next(iter(body.inputs))])
    # The state lives in the outputs, which each turn overwrites.
    state = _paired(body, ["", "", *node.outputs[: max(len(inputs) - 2, 0)]])
    return [Entry(body, state, turns, True, index if isinstance(index, Expr) else None, body.outputs[0])]


def _paired(body: Graph, tensors: Sequence[str]) -> dict[str, str]:
    return {name: tensor for name, tensor in zip(body.inputs, tensors) if tensor}


def _scalar(each: Type | None) -> Dim | None:
    return each.value[0] if isinstance(each, Tensor) and each.value else None


def _branches(node: Node, types: _Types, walked: Sequence[Graph]) -> list[Entry]:
    if len(walked) < 2:
        return [Entry(body, {}) for body in walked]
    flag = _scalar(types[node.inputs[0]])
    taken = (
        unknown("data decides which branch runs", "taken", low=0, high=1)
        if flag is None
        else choose(unequal(flag, 0), 1, 0)
    )
    shares = {"then_branch": taken, "else_branch": 1 - taken}
    return [Entry(node.call.attributes[name], {}, share) for name, share in shares.items() if share != 0]


def _turns(node: Node, inputs: Sequence[str], types: _Types) -> Dim:
    call: Any = node.call
    given: list[Any] = [types.get(name) for name in inputs]
    if call.name == "SequenceMap":
        if not isinstance(given[0], SequenceType):
            raise Undecided("the sequence is unknown")
        return given[0].length
    if call.name == "Scan":
        scanned = given[-call.attributes["num_scan_inputs"]].dims
        return (
            scanned[0] * scanned[1]
            if call.version < 9
            else scanned[call.attributes.get("scan_input_axes", [0])[0]]
        )
    for name in node.outputs[max(len(inputs) - 2, 0) :]:
        if isinstance(stack := types.get(name), Tensor) and stack.shape:
            return stack.shape[0]
    # With no stacked output to tell, the rule is asked again for one more: the index of each turn.
    counted = copy(call.bodies[0])
    counted.outputs = [*counted.outputs, next(iter(counted.inputs))]
    body = Body(counted, {name: types[name] for name in call.captures})
    stack: Tensor = call.operator.rule(*given, body=body, outputs=len(node.outputs) + 1)[-1]
    return stack.dims[0] if stack.shape else 0
