"""`fold` beside onnxsim and onnxslim: the size nodes that each leaves, and its CPU time.

Each is given a loaded model and returns one. Every folded model is also run against its original.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import onnx

import foreshape as fs
from benchmarks.exports import EXPORTS, exported_models, feeds
from benchmarks.support import best_cpu_time, print_table, published_models
from foreshape.onnx.fold.counting import take_census

PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
HEADER = ["model", "size nodes", "foreshape", "onnxsim", "onnxslim"]
HEADER += ["foreshape ms", "onnxsim ms", "onnxslim ms", "runs alike", "greatest difference"]

Tool = Callable[[onnx.ModelProto], onnx.ModelProto]


def _tools() -> list[Tool]:
    import onnxsim
    import onnxslim

    return [lambda model: fs.fold(model).model, lambda model: onnxsim.simplify(model)[0], onnxslim.slim]


def _measure(tool: Tool, path: Path) -> tuple[int, float]:
    """The size nodes left, and milliseconds. Each call gets its own copy, since a tool may edit it."""
    repeats = 1 if path.stat().st_size > 1 << 24 else 3
    copies, results = [onnx.load(path) for _ in range(repeats)], []
    seconds = best_cpu_time(lambda: results.append(tool(copies.pop())), repeats, budget=0.5)
    return take_census(results[0].graph).size_nodes, seconds * 1e3


def _cases(name: str) -> list[Mapping[str, object]]:
    """An export's traced sizes and two multiples of them; else none, which leaves it to `verify`."""
    if name not in EXPORTS:
        return []
    traced = EXPORTS[name].sizes
    scalable = [size for size in traced if size != "frames" and not name.startswith("vit")] or ["batch"]
    return [feeds(name, {size: traced[size] * times for size in scalable}) for times in (1, 2, 3)]


def _rows(models: Mapping[str, Path], tools: list[Tool]) -> Iterator[list[object]]:
    totals = [0] * 7
    for name, path in models.items():
        folded = fs.fold(path)
        runs = folded.verify(*_cases(name))
        counts, times = zip(*[_measure(tool, path) for tool in tools])
        figures = [folded.before.size_nodes, *counts, *times]
        totals = [total + figure for total, figure in zip(totals, figures)]
        yield [name, *figures, len(runs), max(run.difference for run in runs)]
    yield ["all", *totals, "", ""]


def run() -> None:
    from huggingface_hub import hf_hub_download

    tools, exports = _tools(), exported_models()
    for tool in tools:  # pays for imports
        tool(onnx.load(exports["unet-script"]))
    print_table(HEADER, _rows({**published_models(), "Piper": Path(hf_hub_download(*PIPER))}, tools))
    print_table(HEADER, _rows(exports, tools))
