"""Moves that take computed sizes: to make, reshape, cut or lengthen a tensor."""

import numpy as np
from onnx import numpy_helper
from support.fuzzing.arithmetic import literal, number, operand, scalar, size_of, vector
from support.fuzzing.builder import FLOAT, INT, Size, bulk, most, move, replaced

FAR = (2**63 - 1, -(2**63), 2**31 - 1, -(2**31), 1 - 2**63, 10**9)


def as_size(size):
    return size if not isinstance(size, int) or size >= 0 else 1


@move(2, since=9)
def constant_of_shape(b):
    numbers = [operand(b, 1, 2, 3) for _ in range(b.rng.randint(1, 3))]
    dtype, value = b.one_of((FLOAT, np.float32([0.5])), (FLOAT, np.float32([0])), (INT, np.int64([2])))
    name = b.node("ConstantOfShape", vector(b, numbers), value=numpy_helper.from_array(value))
    b.keep(name, dtype, [as_size(size) for _, size in numbers])


@move(3, since=11)
def range_(b):
    (start, low), (limit, high) = operand(b, 0, 0, 0, 1, -2, 6), number(b)
    if b.chance(0.25):
        ends = [b.node("Cast", scalar(b, end), to=FLOAT) for end in (start, limit)]
        step = b.one_of(1.0, 0.5, 2.0, 0.7, 3.0, -1.0, 1.5, 0.3)
        name, dtype = b.node("Range", *ends, step), FLOAT
    else:
        step = b.one_of(1, 1, 2, 3, -1, -2) if b.chance(0.85) else scalar(b, number(b, 1)[0])
        ends = (limit, start) if step in (-1, -2) else (start, limit)
        name, dtype = b.node("Range", *[scalar(b, end) for end in ends], step), INT
    b.keep(name, dtype, [Size((abs(most(low)) + most(high)) * (3 if dtype == FLOAT else 1))])


@move(6)
def reshape(b):
    x = b.pick(1)
    axis, style = b.rng.randrange(x.rank), b.one_of("merge", "split", "shuffle", "any")
    numbers = [
        (b.constant([0]), size) if b.chance(0.2) else size_of(b, x, i) for i, size in enumerate(x.shape)
    ]
    if style == "merge" and axis:
        numbers[axis - 1 :] = [size_of(b, x, i) for i in range(axis - 1, x.rank)]
        merged = b.node("Mul", numbers[axis - 1][0], numbers[axis][0])
        numbers[axis - 1 : axis + 1] = [(merged, Size(bulk(x.shape[axis - 1 : axis + 1])))]
    elif style == "split":
        factor = literal(b, 1, 2, 2, 3)
        rest = b.node("Div", size_of(b, x, axis)[0], factor[0]), Size(most(x.shape[axis]) / factor[1])
        numbers[axis : axis + 1] = b.rng.sample([factor, rest], 2)
    elif style == "shuffle":
        numbers = b.rng.sample([size_of(b, x, i) for i in range(x.rank)], x.rank)
    else:
        numbers = [operand(b, 1, 1, 2, -1, 0) for _ in range(b.rng.randint(1, 3))]
        numbers = [(name, Size(most(size) + 2)) for name, size in numbers]
    if b.chance(0.85 if style == "any" else 0.4):
        free = b.rng.randrange(len(numbers))
        numbers[free] = b.constant([-1]), Size(bulk(x.shape)) if style == "any" else numbers[free][1]
    name = b.node("Reshape", x, vector(b, numbers), allowzero=b.since(14, None, None, 1))
    b.keep(name, x.dtype, [size for _, size in numbers])


@move(7)
def slice_(b):
    x = b.pick(1)
    axes = b.axes(x.rank)[:2]
    shape = x.shape
    for axis in axes:
        shape = replaced(shape, axis, Size(most(shape[axis])))
    if b.opset < 10:
        starts, ends = ([b.one_of(0, 1, 2, -1, -3, 5, FAR[0]) for _ in axes] for _ in range(2))
        b.keep(b.node("Slice", x, starts=starts, ends=ends, axes=axes), x.dtype, shape)
        return

    def bounds(*likely):
        numbers = [literal(b, *FAR) if b.chance(0.1) else operand(b, *likely) for _ in axes]
        return vector(b, [(b.node("Neg", n) if b.chance(0.1) else n, size) for n, size in numbers])

    steps = [b.one_of(1, 1, 2, 3, -1, -1, -2) for _ in axes] if b.chance(0.6) else None
    early, late = (0, 0, 0, 1, 2, -2, -5), (FAR[0], FAR[0], -1, -1, 3, 6)
    if steps and steps[0] < 0:
        early, late = (-1, -1, 4, -2, FAR[0]), (FAR[1], FAR[1], 0, 1, -4)
    if steps and b.chance(0.1):
        steps = vector(b, [number(b, 1) for _ in axes])
    b.keep(b.node("Slice", x, bounds(*early), bounds(*late), axes, steps), x.dtype, shape)


@move(3, since=8)
def expand(b):
    x = b.pick(0, 4)
    numbers = [operand(b, 1, 2, 3)] if b.chance(0.5) or not x.rank else []
    shape = [as_size(size) for _, size in numbers]
    for axis, size in enumerate(x.shape):
        free = size == 1 or b.chance(0.2)
        numbers.append(number(b) if free else literal(b, 1) if b.chance(0.5) else size_of(b, x, axis))
        shape.append(Size(max(most(size), most(numbers[-1][1]))) if free else size)
    b.keep(b.node("Expand", x, vector(b, numbers)), x.dtype, shape)


@move(3)
def pad(b):
    x = b.pick(1, dtype=FLOAT if b.opset < 11 else None)
    mode = b.one_of(None, None, None, "reflect", "edge", "wrap" if b.opset >= 19 else None)
    axes = b.axes(x.rank) if b.opset >= 18 and b.chance(0.4) else None
    padded = axes or range(x.rank)
    if b.opset < 11:
        pads = [b.one_of(0, 0, 1, 2, -1) for _ in range(2 * x.rank)]
        name, growth = b.node("Pad", x, pads=pads, mode=mode), pads
    else:
        numbers = [operand(b, 1, 2, -1, -2) if b.chance(0.4) else literal(b, 0) for _ in (*padded, *padded)]
        name = b.node("Pad", x, vector(b, numbers), *([None, axes] if axes else []), mode=mode)
        growth = [most(size) for _, size in numbers]
    shape = x.shape
    for axis, before, after in zip(padded, growth, growth[len(padded) :]):
        if before or after:
            shape = replaced(shape, axis, Size(most(shape[axis]) + abs(before) + abs(after)))
    b.keep(name, x.dtype, shape)


@move(3)
def split(b):
    x = b.pick(1)
    axis, parts = b.axis(x.rank), b.one_of(1, 2, 2, 3)
    if b.opset >= 13 and b.chance(0.6):
        first = operand(b, 0, 1, 2)
        rest = b.node("Sub", size_of(b, x, axis)[0], first[0]), None
        names = b.node("Split", x, vector(b, [first, rest]), axis=axis, outputs=2)
    elif b.opset < 13 and b.chance(0.3):
        names = b.node("Split", x, split=[1, b.one_of(0, 1, 2)], axis=axis, outputs=2)
    else:
        names = b.node("Split", x, axis=axis, num_outputs=b.since(18, parts), outputs=parts)
    for name in names:
        b.keep(name, x.dtype, replaced(x.shape, axis, Size(most(x.shape[axis]))))


@move(2)
def tile(b):
    x = b.pick(1)
    numbers = [operand(b, 1, 2, 2, 3, 0) if b.chance(0.5) else literal(b, 1) for _ in x.shape]
    shape = [size if n == 1 else Size(most(size) * most(n)) for size, (_, n) in zip(x.shape, numbers)]
    b.keep(b.node("Tile", x, vector(b, numbers)), x.dtype, shape)
