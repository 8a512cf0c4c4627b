"""What is done to the whole model, before the passes and after them."""

from math import prod
from pathlib import Path
from typing import Final

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from foreshape.errors import UsageError
from foreshape.onnx.constants import load_array
from foreshape.onnx.fold.scopes import Names, graphs_within, make_unique, subgraphs
from foreshape.types import MAX_CARRIED

_FIRST_IR_WITH_DEFAULTS: Final = 4  # before it, every initializer is listed as an input


def prepare(model: ModelProto, folder: Path | None, freeze: bool) -> Names:
    if model.training_info:
        raise UsageError("cannot fold a model with training_info, since training changes its initializers")
    scopes = list(graphs_within(model.graph))
    is_old = model.ir_version < _FIRST_IR_WITH_DEFAULTS
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_DEFAULTS)
    for scope in scopes:
        if is_old or (freeze and scope is scopes[0]):
            _freeze(scope)
        _embed_small_tensors(scope, folder)
    return make_unique(scopes)


def _freeze(graph: GraphProto) -> None:
    weights = {each.name for each in graph.initializer} | {
        each.values.name for each in graph.sparse_initializer
    }
    inputs = [each for each in graph.input if each.name not in weights]
    del graph.input[:]
    graph.input.extend(inputs)


def _embed_small_tensors(graph: GraphProto, folder: Path | None) -> None:
    """Inference reads no external data unless a rule asks, and these may be the operands of sizes."""
    for tensor in graph.initializer:
        is_small = tensor.data_location == TensorProto.EXTERNAL and prod(tensor.dims) <= MAX_CARRIED
        if is_small and (array := load_array(tensor, folder)) is not None:
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def drop_unused_functions(model: ModelProto) -> None:
    unused = {(each.domain, each.name, each.overload): each for each in model.functions}
    pending: list[NodeProto] = list(model.graph.node) if unused else []
    for node in pending:
        if function := unused.pop((node.domain, node.op_type, node.overload), None):
            pending += [
                *function.node,
                *[inner for each in function.attribute_proto for inner in each.g.node],
            ]
        pending += [inner for body in subgraphs(node) for inner in body.node]
    for index in reversed(range(len(model.functions))):
        function = model.functions[index]
        if (function.domain, function.name, function.overload) in unused:
            del model.functions[index]
