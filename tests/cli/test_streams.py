"""What commands do with their standard streams, and with what `-o` names."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner
from onnx import helper

from foreshape.cli import main

DECODER = str(Path(__file__).parents[2] / "examples" / "decoder.onnxtxt")


def run(*arguments, stdout=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "foreshape", *map(str, arguments)]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | environment)


def test_a_name_that_the_encoding_lacks_is_escaped(tmp_path):
    x, y = (helper.make_tensor_value_info(name, 1, ["größe"]) for name in ("入", "y"))
    graph = helper.make_graph([helper.make_node("Relu", ["入"], ["y"])], "g", [x], [y])
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")
    done = run("infer", tmp_path / "m.onnx", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and "\\u5165  float32[größe]" in done.stdout.decode("cp1252")


def test_a_closed_pipe_does_not_blame_the_model():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = run("check", DECODER, stdout=pipe)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a device that is always full")
def test_a_full_disk_is_one_message():
    with open("/dev/full", "wb") as full:
        done = run("check", DECODER, stdout=full)
    assert done.returncode == 2 and done.stderr.count(b"\n") == 1 and b"No space" in done.stderr


def test_the_file_and_the_summary_are_not_mixed(tmp_path):
    with open(tmp_path / "out.onnx", "wb") as file:
        done = run("infer", DECODER, "-o", file.name, stdout=file)
    assert done.returncode == 2 and b"where the command prints" in done.stderr


@pytest.mark.parametrize("command", ["infer", "fold", "report"])
@pytest.mark.parametrize("output", ["new/", ".", "", "-"])
def test_the_output_is_a_file(command, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(main, [command, DECODER, "-o", output])
    assert done.exit_code == 2 and "the name of a file" in done.output and not os.listdir()
