import numpy as np
import pytest
from support.oracle import Case, contrib, filled, hold, ints, ones

X, ONE, U8, I8 = "float32[n, s, h]", np.float32(1), np.uint8(0), np.int8(0)
Q, Q2 = "uint8[n, s, h]", "uint8[m, k]"
HIDDEN = "float32[k]"

CASES = [
    *[contrib(name, [X]) for name in ("Gelu", "QuickGelu", "FastGelu", "ScaledSiLU", "SampleOp", "Trilu")],
    *[contrib(name, [X, HIDDEN]) for name in ("BiasGelu", "FastGelu")],
    contrib("GatedAdd", [X, "float32[m, t, k]", "float32[n, s, 1]"]),
    contrib("MurmurHash3", ["int32[n, s]"]),
    contrib("MurmurHash3", ["string[n]"], {"positive": 0}),
    contrib("QuantizeLinear", [X, ONE]),
    contrib("QuantizeLinear", [X, "float32[s]", "int16[s]"], {"axis": 1}),
    contrib("DequantizeLinear", [Q, ONE, U8]),
    *[contrib(name, [Q, ONE, U8, Q2, ONE, U8, ONE, U8]) for name in ("QLinearAdd", "QLinearMul")],
    *[contrib(name, [Q, ONE, U8, ONE, U8]) for name in ("QLinearLeakyRelu", "QLinearSigmoid")],
    contrib("QLinearSoftmax", [Q, ONE, U8, ONE, U8], {"opset": 13}),
    contrib("QLinearWhere", ["bool[s, 1]", Q, ONE, U8, Q2, ONE, U8, ONE, U8]),
    contrib(
        "QLinearConcat", [ONE, U8, Q, ONE, U8, "uint8[m, t, h]", ONE, U8], {"axis": 1}, sizes=filled("nmsth")
    ),
    *[
        contrib(name, [x, skip, HIDDEN, "float32[d]"], outputs=4, sizes=filled("nmsh"))
        for name in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
        for x, skip in ((X, "float32[m, t, g]"), (X, "float32[t, h]"), ("float32[s, h]", "float32[t, h]"))
    ],
    contrib("BranchwiseRMSNorm", [X]),
    contrib("GatedRMSNorm", [X, ones(2), "float32[m, t, k]"]),
    contrib("ExpandDims", [X, np.int32(-1)]),
    contrib("ExpandDims", [X, np.int32(1)]),
    contrib("GatherND", [X, "int32[k, 2]"]),
    contrib("Pad", [X, ints(0, 1, 2, 0, 3, 0)]),
    contrib("Pad", [X, ints(0, 1, 2, 0, 3, 0).reshape(1, 6)]),
    contrib("Range", [np.int32(2), np.int32(7)]),
    contrib("Range", [np.float32(7), np.float32(2), np.float32(-2)]),
    contrib("Range", [np.float32(2), np.float32(4.5)]),
    contrib("Range", [np.float32(0), np.float32(7), np.float32(0.7)]),
    contrib("Inverse", ["float32[n, s, s]"]),
    contrib("UnfoldTensor", [X], {"size": 2, "step": 2, "dim": 1}),
    contrib("Unique", ["float32[n]"], outputs=3, data_decides=True),
    contrib("DynamicTimeWarping", ["float32[n, s]"], data_decides=True),
    *[
        contrib(
            "Tokenizer",
            [text],
            {"mark": mark, "mincharnum": 1, "pad_value": "", "separators": [" "]},
            data_decides=True,
        )
        for text in ("string[n]", "string[n, s]")
        for mark in (0, 1)
    ],
    Case("SimplifiedLayerNormalization", [X, "float32[h]"], outputs=2),
    Case("SimplifiedLayerNormalization", [X, "float32[s, h]"], {"axis": 1}, outputs=2),
    Case("LayerNormalization", [X, "float32[h]", "float32[h]"], outputs=3, opset=12),
    *[Case(name, [X], opset=9) for name in ("Affine", "Scale")],
    *[Case(name, [X], {"alpha": 1.0, "beta": 1.0}, opset=9) for name in ("ParametricSoftplus", "ScaledTanh")],
    Case("ImageScaler", ["float32[n, 2, h, w]"], {"bias": [1.0, 2.0]}, opset=9),
    Case("DynamicSlice", [X, ints(1), ints(-1), ints(2)], opset=9),
    Case("Crop", ["float32[n, c, h, w]"], {"border": [1, 0, 2, 1]}, opset=9),
    Case("Crop", ["float32[n, c, h, w]"], {"border": [1, 0, 2, 1], "scale": [2, 1]}, opset=9),
    *[Case(name, [X]) for name in ("MemcpyFromHost", "MemcpyToHost")],
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
