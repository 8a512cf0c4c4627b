import pytest
from support.oracle import Case, Fed, filled, hold, ints, ones

HEADS = {"q_num_heads": 4, "kv_num_heads": 2}
BY_HEAD = ["float32[b, 4, s, 6]", "float32[b, 2, t, 6]", "float32[b, 2, t, 5]"]
PACKED = ["float32[b, s, 24]", "float32[b, t, 12]", "float32[b, t, 10]"]
PAST = ["float32[b, 2, p, 6]", "float32[b, 2, p, 5]"]

CASES = [
    Case("Attention", BY_HEAD, opset=23),
    Case("Attention", PACKED, HEADS, outputs=4, opset=23),
    Case("Attention", [*BY_HEAD, "float32[s, p + t]", *PAST], outputs=4, opset=24),
    *[
        Case("Attention", [*BY_HEAD, "bool[m, k, u, v]"], opset=opset, sizes=filled("bstmkuv"))
        for opset in (23, 24)
    ],
    Case("Attention", [*PACKED, None, *PAST], HEADS, outputs=3, opset=23),
    Case("Attention", [*BY_HEAD, None, None, None, Fed("int64[b]", 1)], opset=24),
    Case("RotaryEmbedding", ["float32[b, 2, s, 4]", ones(9, 2), ones(9, 2), "int64[m, t]"], opset=23),
    Case("RotaryEmbedding", ["float32[b, s, 8]", *["float32[m, t, 2]"] * 2], {"num_heads": 2}, opset=23),
    Case(
        "RotaryEmbedding", ["float32[1, 1, 2, 4]", *["float32[r, 2]"] * 2, ints(0, 3).reshape(1, 2)], opset=23
    ),
    Case("TensorScatter", ["float32[b, 2, t, 4]", "float32[m, 2, s, 4]", "int64[b]"], opset=24),
    Case("TensorScatter", ["float32[b, t]", "float32[b, s]"], {"axis": 1, "mode": "circular"}, opset=24),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
