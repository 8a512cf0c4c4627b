"""The ONNX dialect, and drop-in replacements for the functions of other tools."""

from onnx import ModelProto

from foreshape.engine.inference import infer_graph
from foreshape.onnx.reading import read_model
from foreshape.onnx.writing import annotate

__all__ = ["infer_shapes"]


def infer_shapes(model: ModelProto) -> ModelProto:
    """A copy of the model with every tensor annotated."""
    inference = infer_graph(read_model(model)).raise_faults()
    annotated = ModelProto()
    annotated.CopyFrom(model)
    annotate(annotated, inference)
    return annotated
