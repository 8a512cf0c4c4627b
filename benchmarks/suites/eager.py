"""Eager calls beside onnx's `infer_node_outputs`, and memory over a million distinct shapes."""

import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, defs, helper, numpy_helper
from onnx.shape_inference import infer_node_outputs

import foreshape as fs
from benchmarks.support import cpu_time, in_fresh_process, print_table

CALLS = 2000
REPEATS = 7
PADS, STRIDES = [1, 1, 1, 1], [2, 2]
TARGET = np.array([-1, 16], np.int64)


class Case(NamedTuple):
    name: str
    shapes: Callable[[int], list[tuple[int, ...]]]  # of the float inputs, from a size that varies
    attributes: dict[str, Any]
    by_name: Callable[..., object]  # the call as a user writes it


CASES = [
    Case("Add", lambda n: [(n, 8, 64), (64,)], {}, lambda a, b: fs.infer_op("Add", a, b)),
    Case("MatMul", lambda n: [(n, 8, 64), (64, 32)], {}, lambda a, b: fs.infer_op("MatMul", a, b)),
    Case(
        "Conv",
        lambda n: [(n, 3, 32, 32), (8, 3, 3, 3)],
        {"pads": PADS, "strides": STRIDES},
        lambda x, w: fs.infer_op("Conv", x, w, pads=PADS, strides=STRIDES),
    ),
    Case("Reshape", lambda n: [(n, 8, 64)], {}, lambda x, target: fs.infer_op("Reshape", x, target)),
]


def _our_inputs(case: Case, size: int) -> list[fs.Tensor]:
    target = [fs.Tensor.from_array(TARGET)] if case.name == "Reshape" else []
    return [*[fs.Tensor("float32", shape) for shape in case.shapes(size)], *target]


def _their_arguments(case: Case, size: int) -> tuple[Any, ...]:
    """All that can be made beforehand is: the schema, the node and the types."""
    shapes = case.shapes(size)
    types = {f"x{i}": helper.make_tensor_type_proto(TensorProto.FLOAT, each) for i, each in enumerate(shapes)}
    data = {}
    if case.name == "Reshape":
        types["target"] = helper.make_tensor_type_proto(TensorProto.INT64, TARGET.shape)
        data["target"] = numpy_helper.from_array(TARGET)
    return (
        defs.get_schema(case.name),
        helper.make_node(case.name, types, ["y"], **case.attributes),
        types,
        data,
    )


def _each(function: Callable[..., object], calls: list[Any]) -> None:
    for arguments in calls:
        function(*arguments)


def _row(case: Case) -> list[float]:
    """Microseconds a call. The four take turns, so that a busy moment does not fall on one alone."""
    distinct = [_our_inputs(case, size) for size in range(2, CALLS + 2)]
    theirs = [_their_arguments(case, size) for size in range(2, CALLS + 2)]
    prepared = fs.prepare_op(case.name, **case.attributes)
    times = []
    for _ in range(REPEATS):
        fs.clear_caches()
        _each(prepared, distinct)  # fills its cache
        warm = cpu_time(lambda: _each(prepared, distinct))
        fs.clear_caches()
        miss = cpu_time(lambda: _each(case.by_name, distinct))
        hit = cpu_time(lambda: _each(case.by_name, distinct))
        times.append((cpu_time(lambda: _each(infer_node_outputs, theirs)), hit, warm, miss))
    return [min(column) / CALLS * 1e6 for column in zip(*times)]


def _rows() -> Iterator[list[object]]:
    rows = {case.name: _row(case) for case in CASES}
    rows["mean"] = [sum(column) / len(CASES) for column in zip(*rows.values())]
    for name, (peer, hit, warm, miss) in rows.items():
        yield [name, peer, hit, warm, miss, peer / hit, peer / miss]


def _peaks() -> list[tuple[int, float]]:
    """The peak memory in MB, as the number of distinct shapes grows."""
    add, bias, peaks = fs.prepare_op("Add"), fs.Tensor("float32", (64,)), []
    for size in range(1, 1_000_001):
        add(fs.Tensor("float32", (size, 64)), bias)
        if size in (100_000, 500_000, 1_000_000):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peaks.append((size, peak / (2**20 if sys.platform == "darwin" else 2**10)))
    return peaks


def run() -> None:
    header = ["operator", "onnx µs", "hit µs", "prepared hit µs", "miss µs", "times faster, hit", "miss"]
    print_table(header, _rows())
    print_table(["distinct shapes", "peak MB"], in_fresh_process(_peaks))
