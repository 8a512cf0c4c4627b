"""What the caller says of a model, in the forms that people write."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import foreshape as fs

DECODER = Path(__file__).parents[2] / "examples" / "decoder.onnxtxt"


@pytest.mark.parametrize("shape", ["[1, n]", " [1,n]", (1, "n"), [1, "n"]])
def test_a_bare_shape_keeps_the_declared_dtype(shape):
    assert fs.infer(DECODER, inputs={"input_ids": shape})["input_ids"] == fs.Tensor("int64", (1, "n"))


@pytest.mark.parametrize(("options", "advice"), [
    ({"inputs": ["int64[1, 2]"]}, "inputs is a dict by name"),
    ({"dims": "batch=1"}, "dims is a dict by name"),
    ({"assume": ["seq=5"]}, "write a condition like"),
])  # fmt: skip
def test_a_wrong_form_gets_advice(options, advice):
    with pytest.raises(fs.UsageError, match=advice):
        fs.infer(DECODER, **options)


def test_results_read_well_at_a_prompt():
    result = fs.infer(DECODER, assume=["seq >= 1"])
    assert repr(result.requirements) == "[past + seq <= 2048, from node /embed/Gather]"
    assert f"{result['input_ids']:>18}|{result['input_ids'].shape[1]:<4}|" == " int64[batch, seq]|seq |"


def test_a_crop_that_ends_at_a_sentinel_when_it_is_zero():
    """As TensorFlow's converter writes `x[: len(x) - len(x) % 2]`."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n] x) => (float[] y)
        <int64[1] zero = {0}, int64[1] two = {2}, int64[1] most = {2147483647}> {
            n = Shape(x)  odd = Mod(n, two)  back = Neg(odd)  none = Equal(odd, zero)
            flag = Cast<to = 7>(none)  far = Mul(flag, most)  end = Add(back, far)
            y = Slice(x, zero, end)
        }""")
    assert all(fs.verify(model, dims={"n": n}, runs=1) for n in range(4))
    assert "2147483647" not in str(fs.infer(model)["y"])


def test_the_dialects_load_as_attributes():
    script = "import foreshape; print(foreshape.onnx.infer_shapes.__name__, foreshape.torch.__name__)"
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert shown.split() == ["infer_shapes", "foreshape.torch"]


def test_python_code_in_place_of_a_file_gets_advice():
    with pytest.raises(fs.UsageError, match=r"as in encoder\.py:build"):
        fs.infer(DECODER.with_name("encoder.py"))
    with pytest.raises(fs.UsageError, match="takes an ONNX file"):
        fs.fold("package.module:factory")
