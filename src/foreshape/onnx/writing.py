"""Write what was inferred into a model, as ready-made bytes."""

from collections.abc import Container, Iterable, Mapping
from typing import Final

from onnx import AttributeProto, GraphProto, ModelProto, ValueInfoProto

from foreshape.engine.inference import Inference
from foreshape.onnx.reading import OnnxGraph
from foreshape.onnx.type_protos import encode_type, field
from foreshape.types import Type

_VALUE_INFO: Final = 13
_NAME_HEADS: Final = [field(1, bytes(length))[: -length or None] for length in range(512)]
_ENTRY_HEADS: Final = [field(_VALUE_INFO, bytes(length))[: -length or None] for length in range(1024)]


def annotate(model: ModelProto, inference: Inference) -> None:
    """Write the types into `model`, which is the model that was inferred or a copy of it."""
    graph = inference.graph
    assert isinstance(graph, OnnxGraph)
    writer = _Writer(inference)
    writer.write(model.graph, graph, inference.types, is_main=True)


class _Writer:
    def __init__(self, inference: Inference) -> None:
        self._bodies = inference.bodies
        self._names: Container[str] = inference.run.names
        self._encoded: dict[Type, bytes] = {}

    def write(
        self, proto: GraphProto, graph: OnnxGraph, types: Mapping[str, Type], is_main: bool = False
    ) -> None:
        """Inputs of the main graph are written too: they hold the names and sizes that formulas rest on."""
        for value in (*proto.input, *proto.output):
            if value.name in types and not (value.name in graph.sources and is_main and value in proto.input):
                self._retype(value, types[value.name])
        inner = dict(types)
        for name in (
            *graph.inputs,
            *graph.outputs,
            *graph.initializers,
            *(() if is_main else graph.captures()),
        ):
            inner.pop(name, None)
        if not is_main:
            inner = {
                name: inner[name] for name in inner if name in graph.producers or name in graph.constants
            }
        self._write_value_info(proto, inner, set(graph.initializers))
        if self._bodies or any(node.call.bodies for node in graph.nodes):
            self._write_subgraphs(proto, graph)

    def _write_value_info(self, proto: GraphProto, types: dict[str, Type], weights: Container[str]) -> None:
        """An entry that holds more than a type keeps the rest; one for a weight stays as it is."""
        kept = []
        for value in proto.value_info:
            if value.name in weights:
                kept.append(value.SerializeToString())
            elif (value.doc_string or value.metadata_props) and value.name in types:
                self._retype(value, types.pop(value.name))
                kept.append(value.SerializeToString())
        proto.ClearField("value_info")
        tails = {
            each: (body := self._encode(each)) and field(2, body) for each in dict.fromkeys(types.values())
        }
        entries = [field(_VALUE_INFO, entry) for entry in kept]
        entries += _entries(map(str.encode, types), map(tails.__getitem__, types.values()))
        proto.MergeFromString(b"".join(entries))

    def _encode(self, each: Type) -> bytes:
        if each not in self._encoded:
            self._encoded[each] = encode_type(each, self._names)
        return self._encoded[each]

    def _retype(self, value: ValueInfoProto, each: Type) -> None:
        encoded = self._encode(each)
        if not encoded or value.type.HasField("sparse_tensor_type"):
            return
        denotation, old = value.type.denotation, value.type.tensor_type.shape.dim
        meanings = [dim.denotation for dim in old]
        value.type.ParseFromString(encoded)
        if denotation:
            value.type.denotation = denotation
        if any(meanings) and len(meanings) == len(new := value.type.tensor_type.shape.dim):
            for dim, meaning in zip(new, meanings):
                dim.denotation = meaning

    def _write_subgraphs(self, proto: GraphProto, graph: OnnxGraph) -> None:
        calls = {tuple(node.outputs): node.call for node in graph.nodes if node.call.bodies}
        for node in proto.node:
            call = calls.get(tuple(node.output))
            for attribute in node.attribute if call else ():
                body = call.attributes.get(attribute.name) if call else None
                if (
                    attribute.type == AttributeProto.GRAPH
                    and isinstance(body, OnnxGraph)
                    and body in self._bodies
                ):
                    self.write(attribute.g, body, self._bodies[body])


def _entries(names: Iterable[bytes], tails: Iterable[bytes]) -> list[bytes]:
    """A serialised `value_info` field for each name whose type can be written."""
    bodies = [
        _NAME_HEADS[len(name)] + name + tail if len(name) < 512 else field(1, name) + tail
        for name, tail in zip(names, tails)
        if tail
    ]
    return [
        _ENTRY_HEADS[len(body)] + body if len(body) < 1024 else field(_VALUE_INFO, body) for body in bodies
    ]
