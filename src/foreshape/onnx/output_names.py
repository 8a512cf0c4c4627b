"""Annotate a model for consumers that reject formulas among the sizes of its outputs."""

from onnx import ModelProto

from foreshape.engine.inference import Inference
from foreshape.onnx.writing import annotate


def annotate_keeping_output_names(model: ModelProto, inference: Inference) -> None:
    """An output's axis keeps the name that was declared for it. A formula with no such name is left blank."""
    declared = [[dim.dim_param for dim in each.type.tensor_type.shape.dim] for each in model.graph.output]
    annotate(model, inference)
    for output, names in zip(model.graph.output, declared):
        dims = output.type.tensor_type.shape.dim
        for dim, name in zip(dims, names if len(names) == len(dims) else [""] * len(dims)):
            if name:
                dim.dim_param = name
            elif dim.dim_param and not (dim.dim_param.isidentifier() or dim.dim_param in inference.run.names):
                dim.ClearField("dim_param")
