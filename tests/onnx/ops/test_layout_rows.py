import numpy as np
import pytest
from onnx import TensorProto
from support.oracle import Case, Fed, floats, hold, ints

X = "float32[n, c, t]"

CASES = [
    Case("Shape", [X], {"start": -2}),
    Case("Size", [X]),
    Case("Reshape", [X, ints(0, -1)]),
    Case("Reshape", [X, ints(-1, 2)]),
    Case("Squeeze", ["float32[n, 1, t]", ints(1)]),
    Case("Squeeze", [X], {"axes": [-1]}, opset=11),
    Case("Unsqueeze", [X, ints(-1, 0)]),
    Case("Unsqueeze", [X], {"axes": [1]}, opset=11),
    Case("Flatten", [X], {"axis": 2}),
    Case("Transpose", [X], {"perm": [1, 2, 0]}),
    Case("Expand", [X, ints(2, 1, 3, 1)]),
    Case("Tile", [X, ints(2, 0, 1)]),
    Case("Concat", [X, "float32[n, d, t]"], {"axis": 1}),
    Case("Split", [X], {"axis": 1, "num_outputs": 2}, outputs=2),
    Case("Split", [X, ints(1, 2)], {"axis": -1}, outputs=2),
    Case("Split", [X], outputs=2, opset=11),
    Case("Pad", [X, ints(0, 1, 2, 0, 3, 0)]),
    Case("Pad", [X], {"pads": [0, 1, 2, 0, 3, 0]}, opset=10),
    Case("DepthToSpace", ["float32[n, c, h, w]"], {"blocksize": 2}),
    Case("SpaceToDepth", ["float32[n, c, h, w]"], {"blocksize": 2}),
    Case("Slice", [X, ints(1, -1), ints(3, -(2**63)), ints(0, 2), ints(1, -2)]),
    Case("Slice", [X], {"starts": [-2], "ends": [100], "axes": [1]}, opset=9),
    Case("Gather", [X, "int64[k, 2]"], {"axis": 1}),
    Case("GatherElements", [X, "int64[n, k, t]"], {"axis": 1}),
    Case("GatherND", [X, "int64[k, 2]"]),
    Case("Scatter", [X, "int64[k, c, t]", "float32[k, c, t]"], opset=10),
    Case("ScatterElements", [X, "int64[k, c, t]", "float32[k, c, t]"]),
    Case("ScatterND", [X, "int64[k, 2]", "float32[k, t]"]),
    Case("OneHot", ["int64[n, c]", np.int64(5), floats(0, 1)], {"axis": 1}),
    Case("ReverseSequence", [X, "int64[k]"]),
    Case("ConstantOfShape", [ints(2, 0)]),
    Case("ConstantOfShape", [Fed("int64[2]", 3)], data_decides=True),
    Case("Range", [np.int64(7), np.int64(-1), np.int64(-3)]),
    Case("Range", [np.float32(0), np.float32(7), np.float32(0.7)]),
    Case("EyeLike", ["float32[n, c]"], {"dtype": TensorProto.INT64}),
    Case("RandomNormal", [], {"shape": [2, 3]}, opset=21),
    Case("RandomUniform", [], {"shape": [2, 3], "dtype": TensorProto.DOUBLE}, opset=21),
    *[Case(name, [X], opset=21) for name in ("RandomNormalLike", "RandomUniformLike", "Bernoulli")],
    Case("Multinomial", ["float32[n, c]"], {"sample_size": 3}, opset=21),
    Case("NonZero", [X], data_decides=True),
    Case("Compress", [X, "bool[k]"], {"axis": 1}, data_decides=True),
    Case("Unique", ["float32[n, c]"], outputs=4, data_decides=True),
    Case("TopK", [X, ints(2)], outputs=2),
    Case("TopK", [X], {"k": 2, "axis": 1}, outputs=2, opset=9),
    Case("NonMaxSuppression", ["float32[n, k, 4]", "float32[n, c, k]", ints(2)], data_decides=True),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
