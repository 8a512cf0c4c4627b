"""Shape inference as a library call, ModelProto to ModelProto, beside the three peers.

Each tool gets a fresh process for each model. A tiny model pays for its imports and set-up; then the first
call on the real model is timed, and the best of the repeats. Large weights are left out for every tool alike.
"""

import logging
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import ModelProto, TensorProto

from benchmarks.exports import exported_models
from benchmarks.support import best_cpu_time, cpu_time, in_fresh_process, print_table, published_models

Tool = Callable[[ModelProto], ModelProto]

TINY = """
    <ir_version: 8, opset_import: ["": 17]>
    tiny (float[n, 2] x) => (float[] y) <int64[1] flat = {-1}> { both = Add(x, x) y = Reshape(both, flat) }
"""
LARGEST_KEPT = 1 << 14  # bytes of one weight
NAME = re.compile(r"`[^`]*`|\b(?!if\b|else\b)[^\W\d][\w.]*\b(?!\()")  # of a size, not of a function


def _foreshape() -> Tool:
    from foreshape.onnx import infer_shapes

    return infer_shapes


def _onnx() -> Tool:
    return lambda model: onnx.shape_inference.infer_shapes(model, data_prop=True)


def _onnxruntime() -> Tool:
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

    def infer(model: ModelProto) -> ModelProto:
        """The steps of its `infer_shapes`, which would throw a partial result away."""
        tool = SymbolicShapeInference(2**31 - 1, auto_merge=True, guess_output_rank=False, verbose=0)
        tool._preprocess(model)
        while tool.run_:
            tool._infer_impl()
        tool._update_output_from_vi()
        return tool.out_mp_

    return infer


def _onnx_shape_inference() -> Tool:
    import onnx_ir
    from onnx_shape_inference import infer_symbolic_shapes, registry

    registry.collect()
    return lambda model: onnx_ir.to_proto(infer_symbolic_shapes(onnx_ir.from_proto(model)))


TOOLS = {
    "foreshape": _foreshape,
    "onnx": _onnx,
    "onnxruntime": _onnxruntime,
    "onnx-shape-inference": _onnx_shape_inference,
}


class Score(NamedTuple):
    first_ms: float
    best_ms: float
    exact: float  # the share of tensors


def without_weights(path: Path) -> ModelProto:
    """With no declared inner types either, so that each tool shows only what it works out."""
    model = onnx.load(path, load_external_data=False)
    for weight in model.graph.initializer:
        if len(weight.raw_data) > LARGEST_KEPT:
            weight.ClearField("raw_data")
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="absent")
    model.graph.ClearField("value_info")
    return model


def exact_share(model: ModelProto, annotated: ModelProto) -> float:
    """Of the computed tensors, those with a dtype and only numbers or formulas in the input sizes.

    This counts what a tool claims; `foreshape verify --annotations` tells whether it is so.
    """
    inputs = (*model.graph.input, *annotated.graph.input)
    known = {dim.dim_param for each in inputs for dim in each.type.tensor_type.shape.dim} - {"", "?"}

    def is_exact(dim: onnx.TensorShapeProto.Dimension) -> bool:
        if not dim.dim_param:
            return dim.HasField("dim_value")
        return dim.dim_param in known or all(name.strip("`") in known for name in NAME.findall(dim.dim_param))

    types = {
        each.name: each.type.tensor_type for each in (*annotated.graph.value_info, *annotated.graph.output)
    }
    exact = {
        name
        for name, each in types.items()
        if each.elem_type and each.HasField("shape") and all(map(is_exact, each.shape.dim))
    }
    computed = [
        name for node in model.graph.node if node.op_type != "Constant" for name in node.output if name
    ]
    return sum(name in exact for name in computed) / len(computed)


def score(tool_name: str, data: bytes) -> Score | None:
    """None if the tool fails."""
    logging.disable()
    tool, model, results = TOOLS[tool_name](), ModelProto.FromString(data), []
    tool(onnx.parser.parse_model(TINY))
    try:
        first = cpu_time(lambda: results.append(tool(model)))
    except Exception:
        return None
    best = best_cpu_time(lambda: tool(model), repeats=10, budget=0.5) if first < 1 else first
    return Score(1000 * first, 1000 * min(first, best), exact_share(model, results[0]))


def _cells(found: Score | None) -> tuple[object, ...]:
    return (found.first_ms, found.best_ms, f"{found.exact:.1%}") if found else ("fails", "", "")


def run() -> None:
    scores: dict[str, dict[str, Score | None]] = {}
    rows = []
    for name, path in {**published_models(), **exported_models()}.items():
        model = without_weights(path)
        scores[name] = {tool: in_fresh_process(score, tool, model.SerializeToString()) for tool in TOOLS}
        rows += [(name, len(model.graph.node), tool, *_cells(each)) for tool, each in scores[name].items()]
    print_table(["Model", "Nodes", "Tool", "First call, CPU ms", "Repeated, CPU ms", "Exact"], rows)

    summary = []
    for tool in TOOLS:
        pairs = [
            (each[tool], each["foreshape"]) for each in scores.values() if each[tool] and each["foreshape"]
        ]
        first = statistics.geometric_mean(theirs.first_ms / ours.first_ms for theirs, ours in pairs)
        best = statistics.geometric_mean(theirs.best_ms / ours.best_ms for theirs, ours in pairs)
        exact = statistics.mean(theirs.exact for theirs, _ in pairs)
        summary.append((tool, f"{len(pairs)} of {len(scores)}", first, best, f"{exact:.1%}"))
    print("Over the models that a tool finishes; times are geometric means, as multiples of foreshape's.\n")
    print_table(["Tool", "Finishes", "First call", "Repeated", "Mean exact"], summary)
