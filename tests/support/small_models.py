"""Small ONNX models from text, and users' operators that last for one test."""

from contextlib import contextmanager
from math import prod

import onnx
import onnx.parser

from foreshape import registry

HEADER = '<ir_version: 10, opset_import: ["" : 23, "acme" : 1, "com.microsoft" : 1, "ai.onnx.ml" : 3]>\n'


def model(text: str, **weights: tuple[int, ...]) -> onnx.ModelProto:
    """`weights` are the shapes of float32 initializers, which hold zeros."""
    parsed = onnx.parser.parse_model(HEADER + text)
    for name, shape in weights.items():
        data = bytes(4 * prod(shape))
        parsed.graph.initializer.append(
            onnx.helper.make_tensor(name, onnx.TensorProto.FLOAT, shape, data, raw=True)
        )
    return parsed


@contextmanager
def scratch_registry():
    """Whatever is registered in the domain `acme` meanwhile is withdrawn."""
    before = set(registry.operators())
    try:
        yield
    finally:
        for each in set(registry.operators()) - before:
            if each.name.startswith("acme::"):
                registry.withdraw(each)
