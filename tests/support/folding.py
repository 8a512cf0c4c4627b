"""Hold a folded model against its original, in plain onnxruntime sessions that trust every declaration."""

import numpy as np
import onnx
import onnxruntime as ort
from support.fuzzing import random_feeds, random_model, random_sizes
from support.fuzzing.trial import _is_invalid

import foreshape as fs
from foreshape.onnx.runtime import Refusal, Session


def parse(text, opset=18, ir_version=10):
    return onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]> {text}'
    )


def operators(model):
    return [node.op_type for node in model.graph.node]


def session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, enable_fallback=False)


def assert_same(expected, got):
    for wanted, found in zip(expected, got, strict=True):
        if isinstance(wanted, list):
            assert_same(wanted, found)
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def hold(original, folded, cases):
    """Returns on how many of the cases the original ran."""
    assert [each.name for each in folded.graph.output] == [each.name for each in original.graph.output]
    before, after, ran = session(original), session(folded), 0
    for feeds in cases:
        try:
            expected = before.run(None, feeds)
        except Exception:
            continue
        assert_same(expected, after.run(None, feeds))
        ran += 1
    return ran


def with_more_outputs(model, seed):
    """So that more of a random model is live, sizes among it."""
    names = [name for node in model.graph.node[:-1] for name in node.output if name]
    generator = np.random.default_rng(seed)
    for name in generator.permutation(names)[: seed % 4]:
        model.graph.output.add(name=name)
    return model


def try_seed(seed):
    """Fold one random model, as it is and made static. Returns how many runs were compared."""
    model = with_more_outputs(random_model(seed), seed)
    try:
        before = Session(
            model, [name for node in model.graph.node for name in node.output if name], threads=1
        )
    except Refusal:
        return 0
    result, runs = fs.infer(model, strict=False), []
    for sizes in random_sizes(model, seed):
        feeds = random_feeds(model, sizes, seed)
        try:
            tensors = feeds | before.run(feeds)
        except Refusal:
            continue
        if not _is_invalid(result.bind(sizes).inference, tensors):
            runs.append((sizes, feeds, [tensors[each.name] for each in model.graph.output]))
    if runs:
        general = session(fs.fold(model).model)
        for _, feeds, expected in runs:
            assert_same(expected, general.run(None, feeds))
        _hold_static(model, *runs[seed % len(runs)])
    return len(runs)


def _hold_static(model, sizes, feeds, expected):
    static = fs.fold(model, dims=sizes).model
    if "Loop" in operators(
        static
    ):  # what onnxruntime makes of a body that never runs rests on declared sizes
        model.graph.ClearField("input")
        model.graph.input.extend(static.graph.input)
        try:
            expected = session(model).run(None, feeds)
        except Exception:
            return
    assert_same(expected, session(static).run(None, feeds))
