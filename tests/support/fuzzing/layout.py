"""Moves that join and rearrange tensors, or pick elements from them."""

import numpy as np
from onnx import numpy_helper
from support.fuzzing.arithmetic import comparison, literal, number, operand, scalar, size_of, vector
from support.fuzzing.builder import BOOL, FLOAT, INT, Size, bulk, most, move, replaced
from support.fuzzing.sizing import as_size


@move(4)
def concat(b):
    x = b.pick(1)
    axis = b.axis(x.rank)
    others = [b.pick(x.rank, x.rank, x.dtype) for _ in range(b.rng.randint(1, 2))]
    parts = [
        x,
        *[
            y if replaced(y.shape, axis, 0) == replaced(x.shape, axis, 0) or b.chance(0.4) else x
            for y in others
        ],
    ]
    total = Size(sum(most(part.shape[axis]) for part in parts))
    b.keep(b.node("Concat", *parts, axis=axis), x.dtype, replaced(x.shape, axis, total))


@move(2)
def transpose(b):
    x = b.pick(2)
    order = b.rng.sample(range(x.rank), x.rank) if b.chance(0.8) else None
    b.keep(b.node("Transpose", x, perm=order), x.dtype, [x.shape[i] for i in order or range(x.rank)[::-1]])


@move(2)
def unsqueeze(b):
    x = b.pick(0, 3)
    axis = b.axis(x.rank + 1)
    at = axis % (x.rank + 1)
    b.keep(b.listed("Unsqueeze", x, "axes", [axis], 13), x.dtype, [*x.shape[:at], 1, *x.shape[at:]])


@move()
def squeeze(b):
    x = b.pick(1)
    axis = x.shape.index(1) if 1 in x.shape else b.rng.randrange(x.rank)
    b.keep(b.listed("Squeeze", x, "axes", [axis], 13), x.dtype, x.shape[:axis] + x.shape[axis + 1 :])


@move()
def lose_rank(b):
    x = b.pick()
    name = b.node("Squeeze", x)
    if b.chance(0.4):
        name = b.listed("Unsqueeze", name, "axes", [0], 13)
    regain_rank(b, name, x.dtype, bulk(x.shape))


def regain_rank(b, name, dtype, limit):
    if b.chance(0.3):
        name = b.node(b.one_of("Abs", "Transpose", "Identity"), name)
    if b.chance(0.3):
        b.keep(b.node("Flatten", name, axis=0), dtype, [1, Size(limit)])
    else:
        b.keep(b.node("Reshape", name, [-1]), dtype, [Size(limit)])


@move()
def flatten(b):
    x = b.pick(1, dtype=FLOAT if b.opset < 9 else None)
    axis = b.one_of(b.axis(x.rank), b.axis(x.rank), x.rank)
    b.keep(b.node("Flatten", x, axis=axis), x.dtype, [Size(bulk(x.shape[:axis])), Size(bulk(x.shape[axis:]))])


@move()
def blocks(b):
    x = b.pick(4, 4, FLOAT)
    batch, channels, height, width = x.shape
    if b.chance(0.5):
        shape = batch, Size(4 * most(channels)), Size(most(height) / 2), Size(most(width) / 2)
        b.keep(b.node("SpaceToDepth", x, blocksize=2), FLOAT, shape)
    else:
        shape = batch, Size(most(channels) / 4), Size(2 * most(height)), Size(2 * most(width))
        b.keep(b.node("DepthToSpace", x, blocksize=2, mode=b.since(11, None, "CRD")), FLOAT, shape)


def _indices(b):
    """Constant, computed, or a range: never data, so that sizes alone decide whether they fit."""
    if b.chance(0.4):
        array = np.array(b.one_of(0, -1, 1, [0], [1, 0], [[0, -1], [2, 0]], [-2]))
        return b.constant(array), array.shape
    name, size = number(b)
    if b.opset < 11 or b.chance(0.4):
        return b.node("Sub", name, [1]), (1,)
    name = b.node("Range", b.one_of(0, 0, 1, -2), scalar(b, name), b.one_of(1, 1, 2))
    return b.node(b.one_of("Add", "Sub", "Min" if b.opset >= 12 else "Add"), name, 1) if b.chance(
        0.3
    ) else name, (Size(most(size) + 2),)


@move(4)
def gather(b):
    x = b.pick(1)
    axis, (indices, shape) = b.axis(x.rank), _indices(b)
    at = axis % x.rank
    b.keep(b.node("Gather", x, indices, axis=axis), x.dtype, [*x.shape[:at], *shape, *x.shape[at + 1 :]])


@move(2, since=11)
def along_axis(b):
    x = b.pick(1)
    numbers = [size_of(b, x, i) if b.chance(0.7) else operand(b, 1, 2) for i in range(x.rank)]
    index = numpy_helper.from_array(np.int64([b.one_of(0, 0, -1, 1)]))
    indices, axis = b.node("ConstantOfShape", vector(b, numbers), value=index), b.axis(x.rank)
    taken = b.keep(b.node("GatherElements", x, indices, axis=axis), x.dtype, [as_size(n) for _, n in numbers])
    if b.chance(0.5):
        updates = taken if b.chance(0.8) else x
        b.keep(b.node("ScatterElements", x, indices, updates, axis=axis), x.dtype, x.shape)


@move(2, since=12)
def at_points(b):
    x = b.pick(1)
    batch = b.rng.randrange(min(x.rank, 2))
    depth = b.rng.randint(1, x.rank - batch)
    numbers = [
        *[size_of(b, x, 0) if b.chance(0.8) else number(b, 0)] * batch,
        operand(b, 1, 2),
        literal(b, depth),
    ]
    index = numpy_helper.from_array(np.int64([b.one_of(0, 0, -1, 1)]))
    indices = b.node("ConstantOfShape", vector(b, numbers), value=index)
    shape = [*[as_size(size) for _, size in numbers[:-1]], *x.shape[batch + depth :]]
    taken = b.keep(b.node("GatherND", x, indices, batch_dims=batch), x.dtype, shape)
    if not batch and b.chance(0.6):
        updates = b.node("Neg", taken)
        b.keep(b.node("ScatterND", x, indices, updates, reduction=b.since(16, None, "add")), x.dtype, x.shape)


@move(since=11)
def one_hot(b):
    x = b.pick(0, 3, INT)
    (depth, size), axis = operand(b, 1, 3), b.axis(x.rank + 1)
    at = axis % (x.rank + 1)
    name = b.node("OneHot", x, depth if b.chance(0.5) else scalar(b, depth), [0.0, 1.0], axis=axis)
    b.keep(name, FLOAT, [*x.shape[:at], as_size(size), *x.shape[at:]])


def _mask(b, x):
    name = x.name if x.dtype == FLOAT else b.node("Cast", x, to=FLOAT)
    return b.node("Greater", name, b.one_of(0.0, 0.5, 2.0)) if b.chance(0.7) else b.node("Cast", x, to=BOOL)


@move(2, since=9)
def nonzero(b):
    x = b.pick()
    name = b.node("NonZero", _mask(b, x) if b.chance(0.6) else x)
    b.keep(name, INT, [max(x.rank, 1), Size(bulk(x.shape))])


@move(since=9)
def compress(b):
    x, condition = b.pick(1), _mask(b, b.pick(1, 1))
    axis = b.axis(x.rank) if b.chance(0.7) else None
    shape = [Size(bulk(x.shape))] if axis is None else replaced(x.shape, axis, Size(most(x.shape[axis])))
    b.keep(b.node("Compress", x, condition, axis=axis), x.dtype, shape)


@move(since=11)
def unique(b):
    x = b.pick(1)
    axis = b.axis(x.rank) if b.chance(0.5) else None
    shape = [Size(bulk(x.shape))] if axis is None else replaced(x.shape, axis, Size(most(x.shape[axis])))
    names = b.node("Unique", x, axis=axis, sorted=b.one_of(0, 1), outputs=b.rng.randint(1, 4))
    b.keep(names[0], x.dtype, shape)


@move(2)
def top_k(b):
    x = b.pick(1, dtype=FLOAT)
    axis = b.axis(x.rank)
    if b.opset < 10:
        names = b.node("TopK", x, k=b.one_of(1, 2), axis=axis, outputs=2)
    else:
        k = operand(b, 0, 1, 2)[0]
        k = b.node("Min", k, size_of(b, x, axis)[0]) if b.opset >= 12 and b.chance(0.6) else k
        names = b.node("TopK", x, k, axis=axis, outputs=2)
    b.keep(names[0], FLOAT, replaced(x.shape, axis, Size(most(x.shape[axis]))))


@move(since=11)
def suppress_boxes(b):
    scores = b.pick(3, 3, FLOAT)
    numbers = [size_of(b, scores, 0), size_of(b, scores, 2) if b.chance(0.8) else number(b, 0), literal(b, 4)]
    boxes = b.node("ConstantOfShape", vector(b, numbers))
    name = b.node("NonMaxSuppression", boxes, scores, operand(b, 0, 1, 2, 2**63 - 1)[0], [0.5])
    b.keep(name, INT, [Size(bulk(scores.shape)), 3])


@move(since=11)
def select_by_size(b):
    x = b.pick()
    flag = scalar(b, comparison(b, number(b, 1)[0]))
    b.keep(b.node("Where", flag, x, b.node("Neg", x)), x.dtype, x.shape)
