"""Write a draft back into its proto, with the outputs under their own names and nothing that is dead."""

from collections.abc import Callable, Container, MutableSequence
from typing import Any

from onnx import TensorProto, numpy_helper

from foreshape.graph import Node
from foreshape.onnx.fold.declarations import declare_sizes
from foreshape.onnx.fold.draft import Draft
from foreshape.onnx.fold.scopes import rename, subgraphs


def write_back(draft: Draft, *, is_main: bool) -> None:
    proto, resolve = draft.proto, draft.shared.resolve
    _sync_subgraphs(draft)  # first, since an output's own name may be defined anew, after the last node
    for name, output in zip(draft.graph.outputs, proto.output):
        output.name = _restore(draft, name if is_main or resolve(name) == name else None, resolve(name))
    _sync_subgraphs(draft)
    for node in draft.nodes:
        _sync(node, resolve)
    del proto.node[:]
    proto.node.extend([node.source for node in draft.nodes])

    live = {name for node in draft.nodes for name in (*node.inputs, *node.outputs)}
    live.update(each.name for each in (*proto.input, *proto.output))
    for note in proto.quantization_annotation:
        live.update(each.value for each in note.quant_parameter_tensor_names)
    _keep(proto.initializer, live)
    _keep(proto.value_info, live)
    declare_sizes(draft)
    for index in reversed(range(len(proto.sparse_initializer))):
        if proto.sparse_initializer[index].values.name not in live:
            del proto.sparse_initializer[index]
    present = {each.name for each in proto.initializer}
    for name in draft.constants:
        if name in live and name not in present:
            _store(draft, name, proto.initializer.add())


def _restore(draft: Draft, name: str | None, source: str) -> str:
    """Make `source` an output that this graph defines, under `name` if one is given."""
    shared = draft.shared
    if name == source:
        return source
    name = name or shared.names.fresh("output")
    shared.replacements.pop(name, None)
    if draft.is_constant(source):
        holder: dict[str, Any] = shared.arrays if source in shared.arrays else shared.stored
        holder[name] = holder[source]
        draft.constants[name] = None
    elif source not in [each.name for each in draft.proto.output] and _is_made_here(draft, source):
        draft.replace(source, name)
    else:
        draft.nodes.append(draft.make_node("Identity", [source], name))
    return name


def _is_made_here(draft: Draft, name: str) -> bool:
    return any(name in node.outputs for node in reversed(draft.nodes))


def _sync_subgraphs(draft: Draft) -> None:
    for node in draft.nodes:
        for body in subgraphs(node.source) if node.call.bodies else ():
            rename(body, draft.shared.resolve)


def _sync(node: Node, resolve: Callable[[str], str]) -> None:
    source = node.source
    node.inputs, node.outputs = list(map(resolve, node.inputs)), list(map(resolve, node.outputs))
    own = node.inputs[: len(source.input)] if node.call.bodies else node.inputs  # the rest are captured
    if source.input[:] != own:
        source.input[:] = own
    if source.output[:] != node.outputs:
        source.output[:] = node.outputs


def _keep(entries: MutableSequence[Any], names: Container[str]) -> None:
    """Deletes in place, since a copy would copy the weights."""
    for index in reversed([index for index, each in enumerate(entries) if each.name not in names]):
        del entries[index]


def _store(draft: Draft, name: str, into: TensorProto) -> None:
    shared = draft.shared
    into.CopyFrom(
        numpy_helper.from_array(shared.arrays[name]) if name in shared.arrays else shared.stored[name]
    )
    into.name = name
