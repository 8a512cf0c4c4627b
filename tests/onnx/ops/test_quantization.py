import numpy as np
import pytest
from onnx import TensorProto
from support.oracle import Case, floats, hold, ones

X, ONE = "float32[n, c, t]", np.float32(1)
U8, I8 = np.uint8(0), np.int8(0)
WINDOW = {"strides": [2, 1], "pads": [1, 0, 1, 1], "group": 2}
IMAGE, KERNEL = "uint8[n, 4, h, w]", ones(6, 2, 3, 2, dtype=np.uint8)

CASES = [
    Case("QuantizeLinear", [X, ONE], opset=10),
    Case("QuantizeLinear", [X, ONE, I8], opset=13),
    Case("QuantizeLinear", [X, "float32[k]", "int16[k]"]),
    Case("QuantizeLinear", [X, "float32[k]"], {"axis": -1, "output_dtype": TensorProto.INT8}),
    Case("QuantizeLinear", [X, "float32[n, k, t]"], {"block_size": 2}),
    Case("DequantizeLinear", ["int8[n, c]", ONE], opset=10),
    Case("DequantizeLinear", ["int32[n]", floats(1)], opset=13),
    Case("DequantizeLinear", ["uint8[n, c]", "float16[k]"], {"axis": 0}),
    Case("DequantizeLinear", ["uint8[n, c]", "float32[n, k]"], {"block_size": 2}),
    Case("DequantizeLinear", ["uint8[n]", "float32[k]"], {"block_size": 2, "axis": 0}),
    Case("DynamicQuantizeLinear", [X], outputs=3),
    Case("MatMulInteger", ["uint8[n, c, k]", "int8[k, d]", U8, I8]),
    Case("QLinearMatMul", ["uint8[n, c, k]", ONE, U8, "int8[k, d]", ONE, I8, ONE, U8]),
    Case("QLinearMatMul", ["int8[k]", ONE, I8, "int8[n, k, d]", ONE, I8, ONE, I8], opset=10),
    Case("ConvInteger", [IMAGE, KERNEL, U8], WINDOW),
    Case("ConvInteger", [IMAGE, KERNEL], {"auto_pad": "SAME_UPPER", "strides": [2, 3], "group": 2}),
    Case("QLinearConv", [IMAGE, ONE, U8, KERNEL, ONE, U8, ONE, U8, ones(6, dtype=np.int32)], WINDOW),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
