"""A stand-in for onnx's `infer_node_outputs`: the types of one node's outputs."""

from collections.abc import Iterable, Mapping

from onnx import (
    IR_VERSION,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    defs,
)

from foreshape.dims import Dim, symbol, symbols_of
from foreshape.engine.inference import infer_graph, size_names
from foreshape.errors import ModelError
from foreshape.graph import BLANK
from foreshape.onnx.drop_ins import InferenceError
from foreshape.onnx.reading import read_model
from foreshape.onnx.type_protos import read_type, to_type_proto


def infer_node_outputs(
    schema: defs.OpSchema,
    node: NodeProto,
    input_types: Mapping[str, TypeProto],
    input_data: Mapping[str, TensorProto] | None = None,
    input_sparse_data: Mapping[str, SparseTensorProto] | None = None,
    opset_imports: Iterable[OperatorSetIdProto] | None = None,
    ir_version: int = IR_VERSION,
) -> dict[str, TypeProto]:
    """The type of each output, by name. `input_types` also serves subgraphs that read from outside.

    A size that the names in `input_types` cannot express is left blank: a name made up here could
    stand for another size in the next call.
    """
    has_body = any(attribute.HasField("g") for attribute in node.attribute)
    read = [*node.input, *(input_types if has_body else ())]
    types = {name: input_types[name] for name in read if name and name not in node.output}
    versions = {each.domain: each.version for each in opset_imports or ()}
    versions = {"": defs.onnx_opset_version(), schema.domain: schema.since_version} | versions
    try:
        graph = read_model(_model_of(node, types, input_data or {}, versions))
        inference = infer_graph(graph).raise_faults()
    except ModelError as error:
        raise InferenceError(str(error)) from None
    names = set(size_names(map(read_type, types.values())))

    def or_blank(size: Dim) -> Dim:
        return size if all(each.name in names for each in symbols_of(size)) else symbol(BLANK)

    return {
        name: _clear_blanks(to_type_proto(inference.types[name].map(or_blank), names))
        for name in node.output
        if name
    }


def _model_of(
    node: NodeProto,
    types: Mapping[str, TypeProto],
    data: Mapping[str, TensorProto],
    versions: Mapping[str, int],
) -> ModelProto:
    model = ModelProto(ir_version=IR_VERSION)
    for domain, version in versions.items():
        model.opset_import.add(domain=domain, version=version)
    model.graph.node.append(node)
    for name, each in types.items():
        if name in data:
            model.graph.initializer.append(data[name])
            model.graph.initializer[-1].name = name
        else:
            model.graph.input.add(name=name, type=each)
    return model


def _clear_blanks(proto: TypeProto) -> TypeProto:
    inner = proto
    while (kind := inner.WhichOneof("value")) not in (None, "tensor_type"):
        inner = inner.map_type.value_type if kind == "map_type" else getattr(inner, kind).elem_type
    for dim in inner.tensor_type.shape.dim:
        if BLANK in dim.dim_param:
            dim.ClearField("dim_param")
    return proto
