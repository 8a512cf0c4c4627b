"""What `infer_shapes` holds against the schemas, under each flag."""

import onnx
import pytest

from foreshape.onnx import InferenceError, infer_shapes


def model(node):
    header = '<ir_version: 8, opset_import: ["": 18]>'
    return onnx.parser.parse_model(f"{header} g (float[n, 4] x, int64[n, 4] i) => (float[] y) {{ {node} }}")


@pytest.mark.parametrize("flag", ["check_type", "strict_mode"])
def test_dtypes_are_checked_on_request(flag):
    with pytest.raises(InferenceError, match="float32 and int64"):
        infer_shapes(model("y = Add(x, i)"), **{flag: True})


@pytest.mark.parametrize(("node", "complaint"), [
    ("y = Concat(x, x)", "'axis' is missing"),
    ('y = Concat<axis = "last">(x, x)', "must be of type INT"),
    ("y = Relu(x, x)", "has 2 inputs"),
    ("y, z = Relu(x)", "has 2 outputs"),
    ('y = MatMul(x, "")', "is missing"),
])  # fmt: skip
def test_a_malformed_node_is_the_models_fault_under_default_flags(node, complaint):
    with pytest.warns(UserWarning, match=complaint):
        infer_shapes(model(node))
