"""Small models that hold weights in every place that ONNX allows."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper, parser

WIDTH = 2048  # floats; enough for a tensor to be left in its file
FEEDS = {"x": np.ones((2, WIDTH), np.float32), "flag": np.array(True)}


def weight(name, seed):
    return numpy_helper.from_array(np.random.default_rng(seed).random(WIDTH, np.float32), name)


def weighty_model():
    """Weights as initializers (raw, typed and sparse) and as Constant nodes, in branches and a function."""
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "local": 1]>
        main (float[n, {WIDTH}] x, bool flag) => (float[rows, {WIDTH}] y) {{
            constant = Constant<value = float {{0}}>()
            total = Sum(x, raw, typed, constant, sparse)
            chosen = If(flag) <
                then_branch = yes () => (float[] a) {{ a = Add(total, inner) }},
                else_branch = no () => (float[] b) {{ c = Constant<value = float {{0}}>() b = Add(total, c) }}
            >
            shifted = local.shift(chosen)
            y = Concat<axis = 0>(shifted, x)
        }}
        <domain: "local", opset_import: ["": 21]>
        shift (p) => (q) {{ d = Constant<value = float {{0}}>() q = Add(p, d) }}
    """)
    graph = model.graph
    then, otherwise = (attribute.g for attribute in graph.node[2].attribute)
    typed = helper.make_tensor("typed", TensorProto.FLOAT, [WIDTH], numpy_helper.to_array(weight("", 1)))
    graph.initializer.extend([weight("raw", 0), typed])
    indices = numpy_helper.from_array(np.arange(WIDTH), "indices")
    graph.sparse_initializer.append(helper.make_sparse_tensor(weight("sparse", 2), indices, [WIDTH]))
    then.initializer.append(weight("inner", 3))
    for seed, holder in enumerate([graph, otherwise, model.functions[0]], 4):
        holder.node[0].attribute[0].t.CopyFrom(weight("", seed))
    return model


def save_external(path, location="weights.bin"):
    model = weighty_model()
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location)
    return path


def run(path, feeds=FEEDS):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options).run(None, feeds)[0]
