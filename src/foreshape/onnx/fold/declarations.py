"""Bring the types that a model declares into line with the sizes that were bound, and correct stale ones."""

from collections.abc import Container, Mapping

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from foreshape.dims import is_exact
from foreshape.engine.inference import Inference, size_names
from foreshape.onnx.fold.draft import Draft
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
        _refresh(value, types.get(value.name), inference, is_output=False)
    for value in graph.output:
        _refresh(value, types.get(value.name), inference, is_output=True)


def _refresh(value: ValueInfoProto, found: Type | None, inference: Inference, is_output: bool) -> None:
    if not isinstance(found, Tensor) or found.shape is None or not value.type.HasField("tensor_type"):
        return
    shape = value.type.tensor_type.shape
    shape.SetInParent()
    if len(shape.dim) != found.rank:
        del shape.dim[:]
        shape.dim.extend([TensorShapeProto.Dimension()] * found.rank)
    for dim, size in zip(shape.dim, found.shape):
        if isinstance(size, int):
            dim.dim_value = size
        elif is_output and (not is_exact(size) or (dim.dim_param and dim.dim_param not in inference.sizes)):
            continue  # the author's word stands
        elif is_exact(size) and (not is_output or (size.atom and size.atom.name)):
            dim.dim_param = size_text(size, inference.run.names)
        else:
            dim.ClearField("value")


def declare_sizes(draft: Draft) -> None:
    """So that a runtime knows how many sizes a Shape gives, even where it cannot infer the rank."""
    proto = draft.proto
    declared = {each.name for each in (*proto.value_info, *proto.output)}
    for node in draft.nodes:
        if node.call.name == "Shape" and node.outputs[0] not in declared:
            sizes = draft.tensor(node.outputs[0])
            if sizes.value is not None:
                proto.value_info.add(name=node.outputs[0], type=to_type_proto(sizes))
