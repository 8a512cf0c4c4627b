import pytest
from support.oracle import Case, Fed, hold, ints, ones

IMAGE = "float32[n, c, h, w]"
POOLED = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}

CASES = [
    Case("RoiAlign", [IMAGE, "float32[k, 4]", "int64[m]"], {"output_height": 2, "output_width": 3}, opset=16),
    Case("RoiAlign", [IMAGE, "float32[k, 4]", "int64[k]"], opset=10),
    Case("MaxRoiPool", [IMAGE, Fed("float32[k, 5]", 0)], {"pooled_shape": [2, 3]}, opset=21),
    Case("GridSample", [IMAGE, "float32[m, y, x, 2]"], opset=16),
    Case("GridSample", ["float32[n, c, 2, h, w]", "float32[n, z, 3, x, 3]"]),
    Case("AffineGrid", ["float32[n, 2, 3]", ints(2, 3, 4, 5)]),
    Case("AffineGrid", ["float32[2, 3, 4]", Fed("int64[5]", 2)], data_decides=True),
    Case("MaxUnpool", [IMAGE, "int64[n, c, h, w]"], POOLED),
    Case("MaxUnpool", ["float32[n, 2, t]", "int64[n, 2, t]", ints(2, 2, 9)], {"kernel_shape": [2]}),
    Case("Col2Im", ["float32[n, 2*c, k]", ints(3, 2), ints(1, 2)]),
    Case(
        "Col2Im", ["float32[n, c, k]", ints(6), ints(2)], {"strides": [2], "dilations": [2], "pads": [1, 0]}
    ),
    Case("DeformConv", ["float32[n, 2, h + 1, w]", ones(3, 2, 2, 1), "float32[n, 4, h, w]"]),
    Case(
        "DeformConv",
        ["float32[n, 2, h, w]", ones(4, 1, 1, 1), "float32[m, 4, y, w]", ones(4), "float32[n, 2, h, w]"],
        {"group": 2, "offset_group": 2},
    ),
    Case("DeformConv", ["float32[n, 2, h, 1]", ones(3, 2, 3, 1), "float32[n, 6, y, 1]"], {"strides": [2, 1]}),
    Case("CenterCropPad", [IMAGE, ints(3, 5)], {"axes": [-1, 1]}),
    Case("CenterCropPad", ["float32[h, w]", ints(3, 5)]),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
