import json
import subprocess
import sys

import onnx
import pytest
from click.testing import CliRunner

from foreshape.cli import main

PLUGIN = """
import foreshape as fs

@fs.op("acme::Listed", since=2, until=5, needs=(1,))
def listed(x, shape):
    return x
"""


def ops(*arguments):
    return CliRunner().invoke(main, ["ops", *arguments], catch_exceptions=False)


def names(*arguments):
    return [row["name"] for row in json.loads(ops(*arguments, "--json").output)]


def test_it_lists_every_operator_of_the_spec():
    listed = names()
    assert {each.name for each in onnx.defs.get_all_schemas() if not each.domain} <= set(listed)
    assert ops().output.splitlines()[-1] == f"{len(listed)} operators"


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["gelu"], ["Gelu", "com.microsoft::Gelu"]),
        (["ai.onnx::Gelu"], ["Gelu"]),
        (["ai.onnx.ml::SVM*"], ["ai.onnx.ml::SVMClassifier", "ai.onnx.ml::SVMRegressor"]),
        (["Tile", "Abs", "Ab?"], ["Abs", "Tile"]),
    ],
)
def test_patterns(patterns, expected):
    assert names(*patterns) == expected


def test_the_records_of_one_operator_are_one_row():
    (row,) = json.loads(ops("Clip", "--json").output)
    assert row["versions"] == [[1, None]]


def test_a_pattern_that_matches_nothing_gets_a_hint():
    result = ops("MatMull")
    assert result.exit_code == 2
    assert "did you mean 'MatMul'" in result.output


def test_a_plugin_is_listed_and_torch_is_not_imported(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    command = [sys.executable, "-X", "importtime", "-m", "foreshape", "ops", "acme::*", "--plugin", plugin]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[1].split() == ["acme::Listed", "2-4", "1"]
    assert "torch" not in done.stderr


def test_pytorchs_operators_are_listed_apart():
    assert "aten::add.Tensor" in names("--torch", "add")
    assert "aten::mm.default" in names("aten::mm")
    assert "Conv" not in names("--torch")
    assert not [name for name in names() if name.startswith("aten::")]
