"""Each command as a whole process, on the published models, beside a one-line script that calls onnx."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support import FORESHAPE, ONNX_SCRIPT, print_table, published_models, whole_process

OUTPUTS = {"MiniLM": "last_hidden_state", "Kokoro": "waveform"}


def _commands(name: str, model: Path, scratch: Path) -> dict[str, list[object]]:
    written = scratch / "out.onnx"
    return {
        "onnx's `infer_shapes_path`": [*ONNX_SCRIPT, model, written],
        "`infer -o`": [FORESHAPE, "infer", model, "-o", written],
        "`infer`": [FORESHAPE, "infer", model],
        "`check`": [FORESHAPE, "check", model],
        "`explain`": [FORESHAPE, "explain", model, OUTPUTS[name]],
        "`cost`": [FORESHAPE, "cost", model],
        "`place`": [FORESHAPE, "place", model],
        "`fold -o`": [FORESHAPE, "fold", model, "-o", written],
        "`report -o`": [FORESHAPE, "report", model, "-o", scratch / "report.html"],
    }


def _rows(scratch: Path) -> Iterator[tuple[object, ...]]:
    yield "", "`import onnx`", *whole_process([sys.executable, "-c", "import onnx"])
    yield "", "`--help`", *whole_process([FORESHAPE, "--help"])
    yield "", "`ops`", *whole_process([FORESHAPE, "ops"])
    models = published_models()
    for name, model in models.items():
        for title, command in _commands(name, model, scratch).items():
            yield name, title, *whole_process(command)
    minilm = models["MiniLM"]
    shard = ["shard", minilm, "--mesh", "dp=2", "--split", "input_ids=S(0)"]
    yield "MiniLM", "`shard`", *whole_process([FORESHAPE, *shard])
    yield "MiniLM", "`verify`", *whole_process([FORESHAPE, "verify", minilm], repeats=1)


def run() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        print_table(["Model", "Command", "Wall, s", "CPU, s", "Peak, MB"], _rows(Path(scratch)))
