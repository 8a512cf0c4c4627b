import numpy as np
import pytest
from onnx import TensorProto
from support.oracle import Case, Fed, hold, ones

REAL, COMPLEX = "float32[n, s, t, 1]", "float32[n, s, t, 2]"
FOUR, TWO = np.int64(4), np.int64(2)

CASES = [
    *[Case(name, [np.int64(5)]) for name in ("BlackmanWindow", "HammingWindow", "HannWindow")],
    Case("HannWindow", [Fed("int32[]", 4)], {"output_datatype": TensorProto.DOUBLE}, data_decides=True),
    Case("MelWeightMatrix", [np.int64(3), np.int64(17), np.int64(800), np.float32(0), np.float32(300)]),
    Case("DFT", [REAL], opset=17),
    Case("DFT", [REAL]),
    Case("DFT", [REAL, np.int64(5)], {"axis": 2, "onesided": 1}, opset=17),
    Case("DFT", [REAL, None, np.int64(1)], {"onesided": 1}),
    Case("DFT", [COMPLEX, FOUR, np.int64(-3)], {"inverse": 1}),
    Case("DFT", [COMPLEX], {"inverse": 1, "onesided": 1}),
    Case("DFT", [COMPLEX, np.int64(5)], {"inverse": 1, "onesided": 1}),
    Case("DFT", [REAL, FOUR, Fed("int64[]", 1)], data_decides=True),
    Case("DFT", ["float32[t, 1]"]),
    Case("DFT", ["float32[t, c]"], {"onesided": 1, "axis": 0}, opset=17),
    Case("STFT", ["float32[n, t, 1]", TWO, ones(4)]),
    Case("STFT", ["float32[n, t]", TWO, None, np.int64(3)]),
    Case("STFT", ["float32[n, t, 2]", TWO, None, FOUR], {"onesided": 0}),
    Case("STFT", ["float32[n, t, 2]", TWO, None, FOUR]),
    Case("STFT", ["float32[n, t, 1]", Fed("int64[]", 2), "float32[k]", TWO], data_decides=True),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
