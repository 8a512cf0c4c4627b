"""Moves that compute: elementwise operators, reductions, products, windows and resizing."""

import numpy as np
from onnx import TensorProto
from support.fuzzing.arithmetic import FACTORS, literal, number, operand, size_of, vector
from support.fuzzing.builder import FLOAT, INT, Size, most, move, replaced

REDUCTIONS = ("Sum", "Sum", "Max", "Min", "Prod", "Mean", "L1", "L2", "LogSumExp", "SumSquare")


def broadcast(left, right):
    rank = max(len(left), len(right))
    pairs = zip(*[(1,) * (rank - len(shape)) + tuple(shape) for shape in (left, right)])
    return [x if y in (1, x) else y if x == 1 else Size(max(most(x), most(y))) for x, y in pairs]


def filled(b, *numbers):
    b.need(b.opset >= 9)
    return b.node("ConstantOfShape", vector(b, numbers))


def like(b, x, axis):
    """That axis's size, or now and then another, which must then turn out equal."""
    return size_of(b, x, axis) if b.chance(0.75) else number(b, 1)


@move(2)
def unary(b):
    x = b.pick()
    on_floats = ("Relu", "Tanh", "Floor", "Ceil", "Sigmoid", "Dropout") if x.dtype == FLOAT else ()
    b.keep(b.node(b.one_of("Neg", "Abs", "Identity", *on_floats), x), x.dtype, x.shape)


@move(2)
def cast(b):
    x = b.pick()
    middle = getattr(TensorProto, b.one_of("INT32", "DOUBLE", "BOOL", "FLOAT16", "INT64", "FLOAT", "INT8"))
    dtype = b.one_of(FLOAT, FLOAT, INT)
    b.keep(b.node("Cast", b.node("Cast", x, to=middle), to=dtype), dtype, x.shape)


@move(6)
def binary(b):
    x = b.pick()
    y = b.pick(dtype=x.dtype)
    op_type = b.one_of("Add", "Sub", "Mul", "Max", "Min", "Less", "Greater", "Equal", "PRelu", "Sum")
    b.need(x.dtype == FLOAT or (b.opset >= 12 and op_type not in ("PRelu", "Sum")))
    b.need(b.opset >= {"Max": 8, "Min": 8, "Sum": 8, "Equal": 11, "Less": 9, "Greater": 9}.get(op_type, 7))
    if b.chance(0.35):
        name, _ = operand(b, 0, 1, 2, -3)
        y = y._replace(name=b.node("Cast", name, to=x.dtype), shape=(1,))
    name = b.node(op_type, *b.rng.sample([x, y], 2))
    if op_type in ("Less", "Greater", "Equal"):
        name = b.node("Where", name, x, y) if b.chance(0.6) else b.node("Cast", name, to=x.dtype)
    b.keep(name, x.dtype, broadcast(x.shape, y.shape))


@move(since=10)
def divide(b):
    x = b.pick(dtype=INT)
    b.keep(b.node(b.one_of("Div", "Mod"), x, b.one_of(2, 3, -2)), INT, x.shape)


@move(4)
def reduce(b):
    x = b.pick()
    kind = b.rng.choice(REDUCTIONS if x.dtype == FLOAT else REDUCTIONS[:5])
    since = 13 if kind == "Sum" else 18
    axes, keep = b.axes(x.rank) if x.rank and b.chance(0.8) else b.one_of(None, []), b.one_of(0, 1)
    noop = b.since(since, None, 1)
    name = b.listed(f"Reduce{kind}", x, "axes", axes, since, keepdims=keep, noop_with_empty_axes=noop)
    gone = [axis % x.rank for axis in axes] if axes else [] if noop else range(x.rank)
    b.keep(name, x.dtype, [1 if i in gone else n for i, n in enumerate(x.shape) if keep or i not in gone])


@move(2)
def along_one_axis(b):
    x = b.pick(1, dtype=FLOAT)
    axis = b.axis(x.rank)
    op_type = b.one_of("ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax", "CumSum", "LpNormalization")
    if op_type.startswith("Arg"):
        b.keep(b.node(op_type, x, axis=axis), INT, replaced(x.shape, axis, 1))
    elif op_type == "CumSum":
        b.need(b.opset >= 11)
        b.keep(b.node(op_type, x, axis), FLOAT, x.shape)
    else:
        b.keep(b.node(op_type, x, axis=axis), FLOAT, x.shape)


@move(3)
def matmul(b):
    x = b.pick(1, dtype=FLOAT)
    if b.chance(0.3):
        y = b.pick(1, dtype=FLOAT)
        name, shape = y.name, y.shape
    else:
        batch = [b.one_of(like(b, x, -3), literal(b, 1))] if x.rank > 2 and b.chance(0.5) else []
        numbers = [*batch, like(b, x, -1), operand(b, 1, 3)][: 1 if not batch and b.chance(0.2) else 3]
        name, shape = filled(b, *numbers), [Size(most(size)) for _, size in numbers]
    columns = shape[-1:] if len(shape) > 1 else ()
    b.keep(
        b.node("MatMul", x, name), FLOAT, [*broadcast(x.shape[:-2], shape[:-2]), *x.shape[-2:-1], *columns]
    )


@move()
def gemm(b):
    x = b.pick(2, 2, FLOAT)
    flip_a, flip_b, columns = b.one_of(0, 1), b.one_of(0, 1), operand(b, 1, 3)
    weight = filled(b, *[like(b, x, 1 - flip_a), columns][:: -1 if flip_b else 1])
    bias = filled(b, *b.one_of([columns], [like(b, x, flip_a), literal(b, 1)], [number(b, 0)]))
    name = b.node("Gemm", x, weight, bias, transA=flip_a, transB=flip_b)
    b.keep(name, FLOAT, [x.shape[flip_a], Size(most(columns[1]))])


@move(since=12)
def einsum(b):
    operands = [b.pick(1, 3, FLOAT) for _ in range(b.rng.randint(1, 2))]
    letters, sizes, terms = {}, {}, []
    for x in operands:
        for size in x.shape:
            letters.setdefault(size, b.rng.choice("abcdeF"))
            sizes[letters[size]] = Size(max(most(size), most(sizes.get(letters[size], 0))))
        terms.append("".join(letters[size] for size in x.shape))
    result = "".join(b.rng.sample(sorted(sizes), b.rng.randint(0, len(sizes))))
    equation = f"{','.join(terms)}->{result}"
    if b.chance(0.3):
        equation = ",".join(terms)
        result = sorted(letter for letter in sizes if equation.count(letter) == 1)
    b.keep(b.node("Einsum", *operands, equation=equation), FLOAT, [sizes[letter] for letter in result])


@move(2)
def normalize(b):
    x = b.pick(2, dtype=FLOAT)
    op_type = b.one_of(
        "BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization", "Trilu"
    )
    b.need(b.opset >= {"LayerNormalization": 17, "RMSNormalization": 23, "Trilu": 14}.get(op_type, 9))
    if op_type == "Trilu":
        name = b.node(op_type, x)
    elif op_type in ("LayerNormalization", "RMSNormalization"):
        axis = b.one_of(-1, -1, -2)
        scale = filled(b, *[like(b, x, i) for i in range(b.one_of(axis, -1), 0)])
        name, *_ = b.node(op_type, x, scale, axis=axis, outputs=b.one_of(1, 3) if op_type[0] == "L" else 1)
    else:
        b.need(x.rank > 2 or op_type[0] == "B")
        name = b.node(op_type, x, *[filled(b, like(b, x, 1))] * (4 if op_type[0] == "B" else 2))
    b.keep(name, FLOAT, x.shape)


def _window(b, rank, dilated):
    kernel = [b.one_of(1, 2, 3, 3, 4) for _ in range(rank)]
    auto_pad = b.one_of(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
    return {
        "kernel_shape": kernel,
        "auto_pad": auto_pad,
        "strides": [b.one_of(1, 2, 2, 3) for _ in kernel] if b.chance(0.7) else None,
        "dilations": [b.one_of(1, 2) for _ in kernel] if dilated and b.chance(0.3) else None,
        "pads": [b.rng.randrange(k) for k in kernel * 2] if not auto_pad and b.chance(0.7) else None,
    }


@move(4)
def convolve(b):
    x = b.pick(3, 4, FLOAT)
    window, groups = _window(b, x.rank - 2, dilated=True), b.one_of(1, 1, 1, 2)
    kernel = [literal(b, k) for k in window["kernel_shape"]]
    if b.chance(0.4):
        window["kernel_shape"] = None
        kernel[0] = number(b, 0) if b.chance(0.2) else kernel[0]
    channels, produced = like(b, x, 1), literal(b, 2, 4)
    bias = [filled(b, produced)] if b.chance(0.3) else []
    if b.chance(0.6):
        weight = filled(b, produced, (b.node("Div", channels[0], [groups]), None), *kernel)
        name, growth = b.node("Conv", x, weight, *bias, group=groups, **window), 1
    else:
        weight = filled(b, channels, literal(b, produced[1] // groups), *kernel)
        extra = [b.rng.randrange(stride) for stride in window["strides"] or ()] if b.chance(0.4) else None
        target = [b.one_of(3, 4, 6) for _ in kernel] if b.chance(0.1) else None
        window |= {"output_padding": extra or None, "output_shape": target}
        name, growth = b.node("ConvTranspose", x, weight, *bias, group=groups, **window), 3
    b.keep(name, FLOAT, [x.shape[0], produced[1], *[Size(growth * most(n) + 4) for n in x.shape[2:]]])


@move(4)
def pool(b):
    x = b.pick(3, dtype=FLOAT)
    op_type = b.one_of("MaxPool", "MaxPool", "AveragePool", "LpPool")
    if b.chance(0.12):
        b.keep(b.node(f"Global{op_type}", x), FLOAT, [*x.shape[:2], *[1] * (x.rank - 2)])
        return
    window = _window(b, x.rank - 2, b.opset >= {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}[op_type])
    ceil_mode = b.since(18 if op_type == "LpPool" else 10, 0, 1)
    outputs = b.one_of(1, 2) if op_type == "MaxPool" and b.opset >= 8 else 1
    name, *_ = b.node(op_type, x, ceil_mode=ceil_mode, outputs=outputs, **window)
    b.keep(name, FLOAT, [*x.shape[:2], *[Size(most(size) + 3) for size in x.shape[2:]]])


@move(4)
def resize(b):
    x = b.pick(1, 4, FLOAT)
    axes = b.axes(x.rank) if b.opset >= 18 and b.chance(0.5) else None
    resized, nothing = axes or range(x.rank), np.float32([]) if b.opset < 13 else None
    shape = x.shape
    if b.opset >= 11 and b.chance(0.45):
        numbers = [operand(b, 1, 4, 5) if b.chance(0.6) else size_of(b, x, axis) for axis in resized]
        policy = b.since(18, None, None, "not_larger", "not_smaller")
        b.need(policy != "not_smaller" or len(numbers) < 3)
        name = b.node(
            "Resize", x, nothing, nothing, vector(b, numbers), axes=axes, keep_aspect_ratio_policy=policy
        )
        for axis, (_, size) in zip(resized, numbers):
            shape = replaced(shape, axis, Size(most(size) * (4 if policy else 1)))
    else:
        factors = [f for f in FACTORS[:-1] if f >= 1 or b.opset >= 10]
        scales = [b.rng.choice(factors) if b.chance(0.5) else 1.0 for _ in resized]
        for axis, scale in zip(resized, scales):
            shape = shape if scale == 1 else replaced(shape, axis, Size(most(shape[axis]) * scale + 1))
        if b.opset < 10:
            name = b.listed("Upsample", x, "scales", scales, 9)
        else:
            if b.chance(0.2):
                ratio = [b.node("Cast", b.node("Add", number(b, 0)[0], [1]), to=FLOAT) for _ in range(2)]
                scales = b.node("Min" if b.chance(0.1) else "Mul", b.node("Div", *ratio), [1.0] * len(scales))
                b.need(len(resized) < 3)
                shape = [Size(most(size) * 3) for size in shape]
            name = b.node("Resize", x, *([] if b.opset == 10 else [nothing]), scales, axes=axes)
    b.keep(name, FLOAT, shape)
