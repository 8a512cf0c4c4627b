"""Operators that work element by element."""

from foreshape.errors import ShapeError
from foreshape.onnx.dtypes import dtype_of
from foreshape.onnx.ops.arguments import common_dtype
from foreshape.registry import op
from foreshape.rules import elements
from foreshape.rules.elements import Compute
from foreshape.rules.elementwise import cast, elementwise, require_stretches
from foreshape.types import Tensor, Type

UNARY = (
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Celu", "Cos", "Cosh", "Elu", "Erf",
    "Exp", "Expm1", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Log1p", "Mish", "Selu",
    "Shrink", "Sigmoid", "Sin", "Sinh", "Softplus", "Softsign", "Swish", "Tan", "Tanh", "ThresholdedRelu",
)  # fmt: skip
UNARY_ON_VALUES: dict[str, Compute] = {
    "Abs": elements.absolute,
    "Ceil": elements.ceil,
    "Floor": elements.floor,
    "Neg": elements.negate,
    "Not": elements.logical_not,
    "Reciprocal": elements.reciprocal,
    "Relu": lambda x: elements.maximum(x, 0.0 if isinstance(x, float | tuple) else 0),
    "Round": elements.round_half_even,
    "Sign": elements.sign,
    "Sqrt": elements.square_root,
}
ARITHMETIC: dict[str, Compute | None] = {
    "Add": elements.add,
    "Sub": elements.subtract,
    "Mul": elements.multiply,
    "Div": elements.divide,
    "Sum": elements.add,
    "Min": elements.minimum,
    "Max": elements.maximum,
    "And": elements.logical_and,
    "Or": elements.logical_or,
    "Xor": elements.logical_xor,
    **dict.fromkeys(("Mean", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "StringConcat")),
}
COMPARISONS: dict[str, Compute] = {
    "Equal": elements.equal,
    "Greater": elements.greater,
    "GreaterOrEqual": elements.greater_or_equal,
    "Less": elements.less,
    "LessOrEqual": elements.less_or_equal,
}
FIRST_WITH_BROADCASTING = 7


@op(*UNARY)
def same_type(x: Tensor) -> Tensor:
    return x.bare


def _bind_unary(name: str, compute: Compute) -> None:
    @op(name, carries=True)
    def unary(x: Tensor) -> Tensor:
        return x if x.value is None and x.span is None else elementwise(x.dtype, (x,), compute)


def _bind_arithmetic(name: str, compute: Compute | None) -> None:
    @op(name, since=FIRST_WITH_BROADCASTING, carries=compute is not None)
    def arithmetic(*operands: Tensor) -> Tensor:
        dtype, (result, *others) = common_dtype(*operands), operands
        for other in others:
            result = elementwise(dtype, (result, other), compute)
        return result


def _bind_comparison(name: str, compute: Compute) -> None:
    @op(name, since=FIRST_WITH_BROADCASTING, carries=True)
    def comparison(left: Tensor, right: Tensor) -> Tensor:
        return elementwise("bool", (left, right), compute)


for _name, _compute in UNARY_ON_VALUES.items():
    _bind_unary(_name, _compute)
for _name, _optional_compute in ARITHMETIC.items():
    _bind_arithmetic(_name, _optional_compute)
for _name, _compute in COMPARISONS.items():
    _bind_comparison(_name, _compute)


@op("IsNaN", "IsInf", "RegexFullMatch")
def predicate(x: Tensor) -> Tensor:
    return x.with_dtype("bool")


@op("Identity", carries=True, recasts=True)
def identity(x: Type) -> Type:
    return x


@op("Mod", carries=True)
def mod(left: Tensor, right: Tensor, *, fmod: int) -> Tensor:
    return elementwise(
        common_dtype(left, right), (left, right), elements.c_modulo if fmod else elements.modulo
    )


@op("Pow", since=FIRST_WITH_BROADCASTING, carries=True)
def power(base: Tensor, exponent: Tensor) -> Tensor:
    return elementwise(base.dtype, (base, exponent), elements.power)


@op("PRelu", since=FIRST_WITH_BROADCASTING)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return elementwise(x.dtype, (x, slope))  # onnxruntime broadcasts both ways


@op("Where", carries=True)
def where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return elementwise(common_dtype(then, otherwise), (condition, then, otherwise), elements.where)


@op("Clip", carries=True, since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for bound, compute in ((low, elements.maximum), (high, elements.minimum)):
        if bound is not None:
            require_stretches(bound.shape or (), (1,), "a bound")
            if x.value is None or bound.value is None:
                x = x.bare
            else:
                x = elementwise(x.dtype, (x, Tensor(x.dtype, (), bound.value)), compute)
    return x


op("Clip", until=11)(same_type)


@op("Cast", since=6, carries=True, recasts=True)
def cast_to(x: Tensor, *, to: int) -> Tensor:
    return cast(x, dtype_of(to))


@op("CastLike", carries=True)
def cast_like(x: Tensor, like: Tensor) -> Tensor:
    return cast(x, like.dtype)


@op("Dropout", optional_outputs=True, random=True)
def dropout(x: Tensor, *_: Tensor | None, opset: int) -> tuple[Tensor, Tensor]:
    return x.bare, x.with_dtype("bool" if opset >= 10 else x.dtype)


@op("Trilu")
def trilu(x: Tensor, k: Tensor | None = None) -> Tensor:
    if x.shape is not None and x.rank < 2:
        raise ShapeError(f"the input must have at least two axes, and is {x}")
    return x.bare
