"""Requirements that follow from indices, pads and targets are met just where onnxruntime runs."""

from itertools import product

import pytest
from support.verified import parse

import foreshape as fs
from foreshape.dims import substitute_in
from foreshape.onnx.sampling import make_feeds

MODEL = """(float[a, b] x, float[n] table) => (float[] y)
<int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}, int64[2, 2] points = {{0, 2, -2, 0}},
    int64[1] far = {{9}}, int64[2] pads = {{2, -1}}> {{
    shape = Shape (x)
    height = Gather (shape, zero)
    width = Gather (shape, one)
    rows = Range (zero, height, one)
    columns = Range (zero, width, one)
    upright = Unsqueeze (rows, last)
    {}
}}"""


@pytest.mark.parametrize(
    "nodes",
    [
        "y = GatherND (x, points)",
        'y = Pad <mode = "reflect"> (table, pads)',
        'y = Pad <mode = "edge"> (table, pads)',
        'gap = Sub (shape, last)  y = Resize (x, "", "", gap)',
        'short = Slice (x, last, far)  y = Resize (short, "", "", shape)',
        "starts = Mul (rows, width)  y = Gather (table, starts)",
        "starts = Mul (upright, width)  places = Add (starts, columns)  y = Gather (table, places)",
        "gaps = Sub (upright, columns)  y = Gather (table, gaps)",
    ],
)
def test_requirements_decide_whether_it_runs(nodes):
    model = parse(MODEL.format(nodes))
    result = fs.infer(model)
    mixes = [dict(zip("abn", mix)) for mix in product((1, 2, 3), (1, 2, 3), (1, 2, 4, 6))]
    found = fs.verify(model, feeds=[make_feeds(result.inference, mix) for mix in mixes])
    met = [all(substitute_in(each.condition, mix) for each in result.requirements) for mix in mixes]
    assert [trial.passed for trial in found.trials] == met
    assert any(met) != all(met)
