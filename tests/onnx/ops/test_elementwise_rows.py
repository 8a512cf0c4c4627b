import numpy as np
import pytest
from onnx import TensorProto
from support.oracle import Case, Fed, hold, ints

X, Y = "float32[n, c]", "float32[m, d]"
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Trilu"""
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Pow PRelu Sub Sum"

CASES = [
    *[Case(name, [X]) for name in UNARY.split()],
    *[Case(name, [X, Y]) for name in BINARY.split()],
    *[Case(name, ["bool[n, c]", "bool[d]"]) for name in ("And", "Or", "Xor")],
    *[Case(name, ["int32[n, c]", "int32[d]"]) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")],
    Case("Swish", [X], opset=24),
    Case("Not", ["bool[n]"]),
    Case("BitwiseNot", ["uint8[n]"]),
    Case("BitShift", ["uint8[n, c]", "uint8[d]"], {"direction": "LEFT"}),
    Case("BitCast", [X], {"to": TensorProto.INT32}, opset=26),
    Case("Mod", ["int64[n, c]", Fed("int64[d]", 3)]),
    Case("Mod", [X, Y], {"fmod": 1}),
    Case("Mod", [ints(-7, 7), ints(3, -3)]),
    Case("Div", [ints(-7, 7), ints(2, -2)]),
    Case("Pow", [X, "int64[c]"]),
    Case("Sum", [X, "float32[c]", "float32[b, 1, 1]"]),
    Case("Where", ["bool[n, 1]", X, "float32[d]"]),
    Case("Clip", [X, None, np.float32(1)]),
    Case("Clip", [X], {"min": 0.0}, opset=10),
    Case("Cast", [X], {"to": TensorProto.FLOAT16}),
    Case("Cast", [X], {"to": TensorProto.STRING}),
    Case("CastLike", [X, "int8[k]"]),
    Case("Dropout", [X], outputs=2),
    Case("Dropout", [X], outputs=2, opset=10),
    Case("Dropout", [X], opset=7),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
