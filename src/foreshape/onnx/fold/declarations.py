"""Bring the types that a model declares into line with the sizes that were bound, and correct stale ones."""

from collections.abc import Container, Mapping

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from foreshape.dims import Dim, is_exact
from foreshape.engine.inference import Inference, size_names
from foreshape.onnx.type_protos import size_text, to_type_proto
from foreshape.types import Tensor, Type


def declare_inputs(graph: GraphProto, inference: Inference, retyped: Container[str]) -> None:
    for value in graph.input:
        before, after = inference.graph.inputs[value.name], inference.types[value.name]
        if value.name in retyped or not inference.sizes.keys().isdisjoint(size_names([before])):
            value.type.CopyFrom(to_type_proto(after, inference.run.names))


def refresh_declarations(graph: GraphProto, types: Mapping[str, Type], inference: Inference) -> None:
    """Once targets are constants, a runtime can see that a declaration is stale, and may refuse it."""
    for value in graph.value_info:
        _refresh(value, types.get(value.name), inference, keeps_names=False)
    for value in graph.output:
        _refresh(value, types.get(value.name), inference, keeps_names=True)


def _refresh(value: ValueInfoProto, found: Type | None, inference: Inference, keeps_names: bool) -> None:
    if not isinstance(found, Tensor) or found.shape is None or not value.type.HasField("tensor_type"):
        return
    shape = value.type.tensor_type.shape
    shape.SetInParent()
    if len(shape.dim) != found.rank:
        del shape.dim[:]
        shape.dim.extend([TensorShapeProto.Dimension()] * found.rank)
    for dim, size in zip(shape.dim, found.shape):
        is_named = keeps_names and dim.dim_param and dim.dim_param not in inference.sizes
        if isinstance(size, int) or not is_named:
            _write(dim, size, inference.run.names, keeps_names)


def _write(dim: TensorShapeProto.Dimension, size: Dim, names: Container[str], keeps_unknown: bool) -> None:
    if isinstance(size, int):
        dim.dim_value = size
    elif is_exact(size):
        dim.dim_param = size_text(size, names)
    elif not keeps_unknown:
        dim.ClearField("value")
