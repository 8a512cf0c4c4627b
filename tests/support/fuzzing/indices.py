"""Moves whose indices and axes are computed."""

from support.fuzzing.arithmetic import literal, number, operand, scalar, size_of, vector
from support.fuzzing.builder import FLOAT, INT, Size, most, move


def _positions(b):
    name, size = number(b, 1)
    return b.node("Range", b.one_of(0, 0, 1, -2), scalar(b, name), b.one_of(1, 1, 2)), Size(
        abs(most(size)) + 2
    )


@move(3, since=13)
def index_arithmetic(b):
    """A tensor too long to list, of which the least and the greatest element may be known."""
    name, size = _positions(b)
    shape = [size]
    for _ in range(b.rng.randint(1, 2)):
        other = operand(b, 0, 2, -1)[0]
        if len(shape) == 1 and b.chance(0.4):
            other, size = _positions(b)
            if b.chance(0.8):
                name, shape = b.node("Unsqueeze", name, [1]), [*shape, size]
        name = b.node(b.one_of("Add", "Sub", "Mul", "Min", "Max"), *b.rng.sample([name, other], 2))
    b.keep(name, INT, shape)
    if b.chance(0.5):
        x = b.pick(1, 3)
        b.keep(b.node("Gather", x, name), x.dtype, [*shape, *x.shape[1:]])


@move(2, since=18)
def computed_axis(b):
    x = b.pick(1, 4, FLOAT)
    axis = b.node("Mod", number(b, 1)[0], [x.rank])
    op_type = b.one_of("Unsqueeze", "ReduceSum", "ReduceMax", "Pad", "Slice", "Squeeze")
    extras = {"Pad": ([1, 0], None, axis), "Slice": ([1], [3], axis)}.get(op_type, (axis,))
    rank = x.rank + (op_type == "Unsqueeze") - (op_type == "Squeeze")
    b.keep(b.node(op_type, x, *extras), FLOAT, [Size(max(map(most, x.shape)) + 1) for _ in range(rank)])


@move(since=11)
def edit_shape(b):
    x = b.pick(1)
    places = [[b.axis(x.rank)] for _ in range(b.rng.randint(1, 2))]
    numbers = [operand(b, 1, 2) for _ in places]
    name = b.node("ScatterND", b.node("Shape", x), places, vector(b, numbers))
    reach = max(abs(most(size)) for _, size in numbers)
    b.keep(b.node("ConstantOfShape", name), FLOAT, [Size(max(most(size), reach)) for size in x.shape])


@move(since=11)
def reverse_sequences(b):
    x, batch_axis = b.pick(2, dtype=FLOAT), b.one_of(0, 1)
    batch = size_of(b, x, batch_axis) if b.chance(0.7) else literal(b, 1, 2)
    lengths = b.node("Expand", [0], batch[0])
    b.keep(
        b.node("ReverseSequence", x, lengths, batch_axis=batch_axis, time_axis=1 - batch_axis), FLOAT, x.shape
    )
