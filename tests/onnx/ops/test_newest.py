"""Operators and versions that onnxruntime lacks, held against onnx's reference evaluator."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from support.oracle import Case, filled, hold, ones

X = "float32[n, c, t]"
HEADS = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": "linear"}
BY_HEAD = ["float32[b, 4, s, 6]", "float32[b, 2, t, 6]", "float32[b, 2, t, 5]"]
STEP = [np.float32(0.1), np.int64(1)]


def newest(*arguments, **keywords):
    return Case(*arguments, opset=29, runner=ReferenceEvaluator, **keywords)


def optimizer(name, states, **attributes):
    inputs = [*STEP, *["float32[n]", "float32[m, 2]"] * (2 + states)]
    return Case(
        name,
        inputs,
        attributes,
        2 * (1 + states),
        domain="ai.onnx.preview.training",
        runner=ReferenceEvaluator,
    )


CASES = [
    *[newest(name, [X]) for name in ("Expm1", "Log1p")],
    newest("LogCumSumExp", [X], {"axis": 1}),
    *[newest(name, [X, X]) for name in ("GeGLU", "SwiGLU")],
    newest("Gemm", [X, "float32[d, c]", "float32[d]"], {"transA": 1, "transB": 1}),
    newest("Gemm", ["float32[k]", "float32[k, d]"]),
    newest(
        "GroupedMatMul", ["float32[m, k]", "float32[2, n, k]", "int64[m, s]", "float32[2, n]"], {"transB": 1}
    ),
    newest("Pack", ["uint8[n, c]"], {"bits": 3}),
    newest(
        "Pack", ["uint8[n, c]"], {"radix": 3, "group_size": 5, "axis": 0, "output_type": TensorProto.UINT32}
    ),
    newest("Unpack", ["uint8[n, c]", np.int64(5)], {"bits": 3}),
    newest("DequantizePacked", [np.zeros(68, np.uint8)], {"format": "gguf:q8_0", "shape": [2, 32]}),
    newest(
        "CausalConvWithState",
        ["float32[b, 4, s]", ones(4, 1, 3), ones(4), "float32[b, 4, k]"],
        {"dilation": 2},
        outputs=2,
    ),
    newest("LinearAttention", ["float32[b, s, 8]", "float32[b, s, 4]", "float32[b, s, 6]"], HEADS, outputs=3),
    newest(
        "LinearAttention",
        ["float32[b, s, 4]", "float32[b, s, 4]", "float32[b, s, 12]"],
        {**HEADS, "q_num_heads": 2, "v_num_heads": 4},
        outputs=2,
    ),
    Case("FlexAttention", BY_HEAD, domain="ai.onnx.preview", runner=ReferenceEvaluator, sizes=filled("t")),
    optimizer("Adagrad", 1),
    optimizer("Momentum", 1, alpha=0.9, beta=0.1, mode="standard", norm_coefficient=0.0),
    optimizer("Adam", 2),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_the_reference(case):
    hold(case)
