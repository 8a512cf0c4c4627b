"""Rules against `onnx.defs`, and what `infer_shapes` checks under each flag."""

import inspect

import onnx
import pytest
from onnx import defs, helper

from foreshape import registry
from foreshape.onnx import InferenceError, infer_shapes
from foreshape.onnx.calls import qualified


def test_a_default_in_a_rule_is_the_schemas():
    compared = 0
    for schema in defs.get_all_schemas_with_history():
        operator = registry.lookup(qualified(schema.domain, schema.name), schema.since_version)
        parameters = inspect.signature(operator.rule).parameters if operator else {}
        for name, attribute in schema.attributes.items():
            ours = parameters[name].default if name in parameters else inspect.Parameter.empty
            if attribute.default_value.type and ours not in (inspect.Parameter.empty, None):
                theirs = helper.get_attribute_value(attribute.default_value)
                theirs = theirs.decode() if isinstance(theirs, bytes) else theirs
                assert ours == (tuple(theirs) if isinstance(theirs, list) else theirs), (schema.name, name)
                compared += 1
    assert compared > 50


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
