"""Moves with subgraphs, sequences, optionals and functions."""

import numpy as np
from onnx import helper
from support.fuzzing.arithmetic import comparison, literal, number, operand, scalar, size_of, vector
from support.fuzzing.builder import BOOL, FLOAT, INT, Builder, Size, Value, bulk, most, move, replaced
from support.fuzzing.layout import regain_rank

DOMAIN = "local"


def _inner(b):
    b.need(b.depth < 2)
    return Builder(b.rng, b.opset, b)


def _declared(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


def _result(inner, dtype):
    """A few more moves, and the last tensor that they made."""
    inner.grow(inner.rng.randint(1, 2))
    x = inner.pool[-1]
    return Value(inner.node("Cast", x, to=dtype), dtype, x.shape)


def _flag(b):
    if b.chance(0.75):
        return scalar(b, comparison(b, number(b, 1)[0]))
    return b.node("Greater", b.node("ReduceSum", b.pick(dtype=FLOAT), keepdims=0), 1.0)


@move(3, since=11)
def branch(b):
    flag, dtype, inners = _flag(b), b.one_of(FLOAT, FLOAT, INT), [_inner(b), _inner(b)]
    then, otherwise = results = [_result(inner, dtype) for inner in inners]
    numbers = [number(inner, 1) for inner in inners]
    graphs = [
        inner.graph([], [x, (inner.node("Identity", n[0]), INT)])
        for inner, x, n in zip(inners, results, numbers)
    ]
    name, chosen = b.node("If", flag, then_branch=graphs[0], else_branch=graphs[1], outputs=2)
    b.numbers.append((chosen, Size(max(abs(most(size)) for _, size in numbers))))
    if then.rank == otherwise.rank:
        b.keep(name, dtype, [Size(max(most(x), most(y))) for x, y in zip(then.shape, otherwise.shape)])
    else:
        regain_rank(b, name, dtype, max(bulk(then.shape), bulk(otherwise.shape)))


def _next_state(inner, state, start, turn):
    """The state after one turn, and a shape that bounds it after all."""
    axis, style = inner.axis(state.rank), inner.one_of("same", "grow", "double", "shrink", "swap", "by turn")
    longer = replaced(state.shape, axis, Size(most(state.shape[axis]) * 8))
    if style in ("grow", "double"):
        return inner.node("Concat", state, start if style == "grow" else state, axis=axis), longer
    if style == "shrink":
        return inner.node("Slice", state, [inner.one_of(0, 1)], [99], [axis], [inner.one_of(1, 2)]), longer
    if style == "by turn":
        return inner.node("Slice", start, [0], inner.node("Reshape", turn, [1]), [axis]), longer
    if style == "swap":
        return inner.node("Transpose", state), [Size(max(map(most, state.shape))) for _ in state.shape]
    return inner.node("Neg", state), state.shape


@move(3, since=13)
def loop(b):
    start, counter = b.pick(1, 3), number(b, 1)
    turns = scalar(b, b.node("Min", operand(b, 0, 1, 2, 3)[0], [3]))
    inner = _inner(b)
    turn, going, count = inner.name(), inner.name(), inner.name()
    state = Value(inner.name(), start.dtype, tuple(Size(most(size) * 2) for size in start.shape))
    updated, shape = _next_state(inner, state, start, turn)
    counted = inner.node(inner.one_of("Add", "Add", "Sub", "Max"), count, operand(inner, 1, 2)[0])
    stops = b.chance(0.3)
    goes_on = inner.node("Less", turn, b.one_of(0, 1, 5)) if stops else inner.node("Identity", going)
    if b.chance(0.3):
        inner.pool.append(state)
    stacked = _result(inner, FLOAT)
    inputs = [
        _declared(turn, INT, []),
        _declared(going, BOOL, []),
        _declared(state.name, state.dtype),
        _declared(count, INT, [1]),
    ]
    body = inner.graph(inputs, [(goes_on, BOOL), (updated, state.dtype), (counted, INT), stacked])
    flag = b.one_of(None, True, True) if b.chance(0.85) else _flag(b)
    if stops and flag is True and b.chance(0.5):
        turns = b.one_of(None, np.int64(2**63 - 1))
    final, total, rows = b.node("Loop", turns, flag, start, counter[0], body=body, outputs=3)
    b.numbers.append((b.node("Min", total, [20]), Size(20)))
    regain_rank(b, rows, FLOAT, 3 * bulk(stacked.shape))
    b.keep(final, start.dtype, shape)


@move(2, since=11)
def scan(b):
    x, start = b.pick(1, 4, FLOAT), b.pick(dtype=FLOAT)
    axis, inner = b.axis(x.rank), _inner(b)
    at = axis % x.rank
    pads = [int(i == at) for i in range(2 * x.rank)]  # a Scan of no turns crashes onnxruntime
    x = Value(b.node("Pad", x, pads), FLOAT, replaced(x.shape, at, Size(most(x.shape[at]) + 1)))
    state = Value(inner.name(), FLOAT, start.shape)
    item = Value(inner.name(), FLOAT, x.shape[:at] + x.shape[at + 1 :])
    inner.pool += [state, item]
    row = _result(inner, FLOAT)
    body = inner.graph(
        [_declared(state.name, FLOAT), _declared(item.name, FLOAT)], [(inner.node("Neg", state), FLOAT), row]
    )
    place = b.rng.randint(0, row.rank)
    attributes = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_output_axes": [place]}
    _, rows = b.node("Scan", start, x, body=body, outputs=2, **attributes)
    b.keep(rows, FLOAT, [*row.shape[:place], x.shape[at], *row.shape[place:]])


@move(4, since=11)
def sequence(b):
    x = b.pick(1, 4)
    axis = b.axis(x.rank)
    if b.chance(0.6):
        first = operand(b, 1, 2)
        rest = b.node("Sub", size_of(b, x, axis)[0], first[0]), None
        split = b.one_of(None, np.int64(2), scalar(b, first[0]), vector(b, [first, rest]))
        name = b.node("SplitToSequence", x, *([] if split is None else [split]), axis=axis)
    else:
        name = b.node(
            "SequenceConstruct", x, *[b.pick(x.rank, x.rank, x.dtype) for _ in range(b.one_of(0, 1, 2))]
        )
    for _ in range(b.one_of(0, 0, 1, 2)):
        position = [scalar(b, literal(b, 0, -1, 1)[0])] if b.chance(0.5) else []
        if b.chance(0.6):
            name = b.node("SequenceInsert", name, b.pick(x.rank, x.rank, x.dtype), *position)
        else:
            name = b.node("SequenceErase", name, *position)
    if b.opset >= 17 and b.chance(0.15):
        inner = _inner(b)
        item = inner.name()
        body = inner.graph(
            [_declared(item, x.dtype)], [(inner.node("Concat", item, item, axis=b.axis(x.rank)), x.dtype)]
        )
        name = b.node("SequenceMap", name, body=body)
    length = b.node("Reshape", b.node("SequenceLength", name), [1])
    b.numbers.append((length, Size(most(x.shape[axis]) + 3)))
    shape = [Size(most(size) + 3) for size in x.shape]
    if b.chance(0.5):
        b.keep(b.node("SequenceAt", name, scalar(b, operand(b, 0, 0, -1, -1, 1)[0])), x.dtype, shape)
    elif b.chance(0.7):
        b.keep(b.node("ConcatFromSequence", name, axis=axis if b.chance(0.8) else 0), x.dtype, shape)
    else:
        b.keep(b.node("ConcatFromSequence", name, axis=0, new_axis=1), x.dtype, [b.numbers[-1][1], *shape])


@move(since=15)
def optional(b):
    x = b.pick()
    wrapped = b.node("Optional", x)
    b.node("OptionalHasElement", wrapped)
    b.keep(b.node("OptionalGetElement", wrapped), x.dtype, x.shape)


@move(2, since=11)
def call(b):
    arguments, given, inner = [b.pick(), b.pick()], number(b, 1), _inner(b)
    inner.pool = [x._replace(name=inner.name()) for x in arguments]
    inner.numbers = [(inner.name(), given[1])]
    formals = [*[x.name for x in inner.pool], inner.numbers[0][0]]
    result = _result(inner, b.one_of(FLOAT, FLOAT, INT))
    opsets = [helper.make_opsetid("", b.opset), helper.make_opsetid(DOMAIN, 1)]
    b.functions.append(
        helper.make_function(DOMAIN, inner.name(), formals, [result.name], inner.nodes, opsets)
    )
    b.keep(b.node(b.functions[-1].name, *arguments, given[0], domain=DOMAIN), result.dtype, result.shape)
