"""What the suites share: tables, timers and the published models."""

import gc
import multiprocessing
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

PUBLISHED = {"MiniLM": "Xenova/all-MiniLM-L6-v2", "Kokoro": "onnx-community/Kokoro-82M-v1.0-ONNX"}
FORESHAPE = shutil.which("foreshape", path=Path(sys.executable).parent) or "foreshape"
ONNX_SCRIPT = [
    sys.executable,
    "-c",
    "import sys, onnx; onnx.shape_inference.infer_shapes_path(*sys.argv[1:])",
]

# A child's peak memory starts from its parent's, so a bare interpreter starts the command.
_METER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)
sys.exit(os.waitstatus_to_exitcode(status))
"""

Answer = TypeVar("Answer")
Key = TypeVar("Key")


class Usage(NamedTuple):
    """What one whole process took."""

    wall: float  # seconds
    cpu: float  # seconds
    peak_mb: float


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A Markdown table, each row printed as it comes. A float is shown to three figures."""
    print("| " + " | ".join(header) + " |")
    print("|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(_cell, row)) + " |", flush=True)
    print()


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def cpu_time(call: Callable[[], object]) -> float:
    """The CPU seconds of one call."""
    gc.collect()
    start = time.process_time()
    call()
    return time.process_time() - start


def best_cpu_time(call: Callable[[], object], repeats: int = 5, budget: float = 2.0) -> float:
    """The CPU seconds of the quickest of several calls. It stops early once `budget` seconds are spent."""
    times = [cpu_time(call)]
    while len(times) < repeats and sum(times) < budget:
        times.append(cpu_time(call))
    return min(times)


def in_fresh_process(function: Callable[..., Answer], *arguments: Any) -> Answer:
    """Call a module-level function in a new interpreter: there, `cpu_time` times a true first call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def whole_process(command: Sequence[object]) -> Usage:
    """The time and peak memory of one run of a command, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-S", "-c", _METER, *map(str, command)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return Usage(*map(float, done.stdout.split()))


def in_turns(commands: Mapping[Key, Sequence[object]], output: Path, rounds: int = 5) -> dict[Key, Usage]:
    """The least of each command over several rounds, so that a busy spell slows all alike.

    `output` is removed before each run: replacing a file makes the file system flush it.
    """
    runs: dict[Key, list[Usage]] = {key: [] for key in commands}
    for _ in range(rounds):
        for key, command in commands.items():
            output.unlink(missing_ok=True)
            runs[key].append(whole_process(command))
    return {key: Usage(*map(min, zip(*each))) for key, each in runs.items()}


def published_models() -> dict[str, Path]:
    """The published files by short name, downloaded once into Hugging Face's cache."""
    from huggingface_hub import hf_hub_download

    return {name: Path(hf_hub_download(repo, "onnx/model.onnx")) for name, repo in PUBLISHED.items()}
