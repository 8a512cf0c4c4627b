"""How cost grows: with a gigabyte of embedded weights, and from 10,000 nodes to 100,000."""

import tempfile
import tracemalloc
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto, helper

from benchmarks.support import FORESHAPE, ONNX_SCRIPT, cpu_time, in_fresh_process, in_turns, print_table

NODES_PER_LAYER = 5


def layered_model(layers: int, width: int) -> ModelProto:
    """Each layer has a weight of `width` squared, and a Reshape to a computed shape."""
    signature = f"g (float[batch, seq, {width}] x0) => (float[] x{layers})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {signature} {{}}')
    for i in range(layers):
        model.graph.initializer.add(
            name=f"w{i}", data_type=TensorProto.FLOAT, dims=[width, width], raw_data=b"\1" * (4 * width**2)
        )
        model.graph.node.extend(
            [
                helper.make_node("Shape", [f"x{i}"], [f"shape{i}"]),
                helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"product{i}"]),
                helper.make_node("Relu", [f"product{i}"], [f"active{i}"]),
                helper.make_node("Reshape", [f"active{i}", f"shape{i}"], [f"shaped{i}"]),
                helper.make_node("Add", [f"shaped{i}", f"x{i}"], [f"x{i + 1}"]),
            ]
        )
    return model


def _weights(scratch: Path) -> None:
    heavy, light, out = scratch / "heavy.onnx", scratch / "light.onnx", scratch / "out.onnx"
    onnx.save(layered_model(256, 1024), heavy)
    onnx.save(layered_model(256, 2), light)
    commands = {
        "`infer`, the same graph with 4 kB of weights": [FORESHAPE, "infer", light],
        "`infer`": [FORESHAPE, "infer", heavy],
        "`check`": [FORESHAPE, "check", heavy],
        "`explain`": [FORESHAPE, "explain", heavy, "x256"],
        "`infer -o`": [FORESHAPE, "infer", heavy, "-o", out],
        "onnx's `infer_shapes_path`": [*ONNX_SCRIPT, heavy, out],
        "`cp`": ["cp", heavy, out],
    }
    print_table(
        ["With 1 GB of embedded weights", "Wall, s", "CPU, s", "Peak, MB"],
        [(title, *usage) for title, usage in in_turns(commands, out).items()],
    )


def library_call(path: Path) -> tuple[float, float]:
    """The CPU milliseconds of a first call, and the megabytes of Python objects at the peak of a second."""
    from foreshape.onnx import infer_shapes

    model = onnx.load(path)
    infer_shapes(layered_model(1, 3))
    seconds = cpu_time(lambda: infer_shapes(model))
    tracemalloc.start()
    infer_shapes(model)
    return 1000 * seconds, tracemalloc.get_traced_memory()[1] / 2**20


def _nodes(scratch: Path) -> None:
    paths, out = {nodes: scratch / f"{nodes}.onnx" for nodes in (10_000, 100_000)}, scratch / "out.onnx"
    for nodes, path in paths.items():
        onnx.save(layered_model(nodes // NODES_PER_LAYER, 2), path)
    rounds = [
        {nodes: in_fresh_process(library_call, path) for nodes, path in paths.items()} for _ in range(4)
    ]
    whole = in_turns({nodes: [FORESHAPE, "infer", path, "-o", out] for nodes, path in paths.items()}, out)
    rows = [(n, *min(each[n] for each in rounds), whole[n].cpu, whole[n].peak_mb) for n in paths]
    rows.append(("ratio", *(large / small for small, large in zip(rows[0][1:], rows[1][1:]))))
    header = ["Nodes", "`infer_shapes`, CPU ms", "Its objects, MB", "`infer -o`, CPU s", "Its peak, MB"]
    print_table(header, rows)


def run() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _weights(Path(scratch))
        _nodes(Path(scratch))
