"""A graph under edit, with the type of each tensor. The passes work on this, and never on the proto."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper

from foreshape.graph import Call, Graph, Node
from foreshape.onnx.calls import OnnxCall
from foreshape.onnx.constants import load_array
from foreshape.onnx.fold.scopes import Names
from foreshape.onnx.reading import OnnxGraph
from foreshape.types import ANYTHING, MAX_CARRIED, Tensor, Type

Step = Callable[["Draft", Node], bool]
"""May edit a node. Returns True once nothing reads the node, which is then dropped."""


@dataclass
class Shared:
    """What the drafts of a graph and its subgraphs have in common. No name stands for two tensors."""

    names: Names
    opset: int
    bodies: Mapping[Graph, Mapping[str, Type]]  # the types inside each subgraph that can run
    stored: dict[str, TensorProto] = field(default_factory=dict)  # the model's own constants
    arrays: dict[str, Any] = field(default_factory=dict)  # the constants that were worked out
    replacements: dict[str, str] = field(default_factory=dict)
    calls: dict[tuple[Any, ...], Call] = field(default_factory=dict)

    def resolve(self, name: str) -> str:
        while name in self.replacements:
            name = self.replacements[name]
        return name


class Draft:
    def __init__(
        self, graph: OnnxGraph, types: Mapping[str, Type], shared: Shared, captures: Sequence[str] = ()
    ) -> None:
        assert isinstance(graph.proto, GraphProto)
        self.graph, self.proto, self.shared = graph, graph.proto, shared
        self.given = [*graph.inputs, *captures]  # the tensors that exist before its first node
        self.types: dict[str, Type] = {}
        self.constants: dict[str, None] = {}  # those of this scope, in order
        self._alike: dict[object, str] = {}
        self.nodes = self.absorb(graph, types)

    def absorb(self, graph: OnnxGraph, types: Mapping[str, Type]) -> list[Node]:
        """Take over the tensors of a graph, and return its nodes."""
        assert isinstance(graph.proto, GraphProto)
        if graph is self.graph:
            self.types.update(types)
        else:
            self.types.update({name: each for name, each in types.items() if name not in self.types})
            self.proto.value_info.extend(graph.proto.value_info)
            self.proto.sparse_initializer.extend(graph.proto.sparse_initializer)
        dense = dict(graph.sources)
        for weight in graph.proto.sparse_initializer:
            dense.pop(weight.values.name, None)
        sparse = [
            Node(Call("Constant", None, {}, 1), [], node.output[:], node)
            for node in graph.proto.node
            if node.op_type == "Constant" and any(each.name == "sparse_value" for each in node.attribute)
        ]
        for node in sparse:
            dense.pop(node.outputs[0], None)
        self.shared.stored.update(dense)
        for name in dense:
            tensor: Any = graph.constants[name]
            array = self.array(name) if tensor.value is None and tensor.count <= 1 else None
            self._keep(name, tensor if tensor.value is not None else _likeness(array))
        return [*sparse, *graph.nodes]

    def tensor(self, name: str) -> Tensor:
        """Of a sequence or the like, nothing is known."""
        found = self.types.get(name)
        return found if isinstance(found, Tensor) else ANYTHING

    def is_constant(self, name: str) -> bool:
        return name in self.shared.stored or name in self.shared.arrays

    def array(self, name: str) -> Any:
        """The elements of a constant, or None if they are not at hand."""
        if name in self.shared.arrays:
            return self.shared.arrays[name]
        return load_array(self.shared.stored[name], self.graph.folder)

    def define(self, name: str, array: Any) -> str:
        """Make the tensor a constant. Returns the name that it goes by, since small ones are shared."""
        tensor = Tensor.from_array(array, keep_value=array.size <= MAX_CARRIED and array.dtype.kind in "bi")
        self.types[name], self.shared.arrays[name] = tensor, array
        return self._keep(name, tensor if tensor.value is not None else _likeness(array))

    def integers(self, elements: Sequence[Any], shape: Sequence[int] | None = None) -> str:
        """An int64 constant: a vector, unless it is given a shape."""
        tensor = Tensor("int64", (len(elements),) if shape is None else shape, elements)
        if tensor in self._alike:
            return self._alike[tensor]
        array = np.array(elements, np.int64)
        return self.define(self.shared.names.fresh("const"), array if shape is None else array.reshape(shape))

    def _keep(self, name: str, likeness: object) -> str:
        first = name if likeness is None else self._alike.setdefault(likeness, name)
        self.constants[name] = None
        self.replace(name, first)
        return first

    def replace(self, old: str, new: str) -> None:
        """Whatever read `old` reads `new`."""
        if old and old != new:
            self.shared.replacements[old] = new

    def detach(self, node: Node, position: int, new: str) -> None:
        """Replace one output of a node that may stay for its others."""
        self.replace(node.outputs[position], new)
        node.outputs = [
            *node.outputs[:position],
            self.shared.names.fresh("unread"),
            *node.outputs[position + 1 :],
        ]

    def make_node(self, op_type: str, inputs: Iterable[str], output: str, **attributes: Any) -> Node:
        shared, key = self.shared, (op_type, *attributes.items())
        if key not in shared.calls:
            shared.calls[key] = OnnxCall("", op_type, shared.opset, attributes, 1)
        return Node(
            shared.calls[key], list(inputs), [output], helper.make_node(op_type, [], [], **attributes)
        )

    def sweep(self, *steps: Step) -> None:
        """Take each node through the steps. What a step appends to `nodes` goes before that node."""
        pending, self.nodes = self.nodes, []
        resolve, replaced = self.shared.resolve, self.shared.replacements.keys()
        for node in pending:
            if not replaced.isdisjoint(node.inputs):
                node.inputs = list(map(resolve, node.inputs))
            for step in steps:
                if step(self, node):
                    break
            else:
                self.nodes.append(node)

    @property
    def outputs(self) -> list[str]:
        """The tensors that now give the graph's outputs."""
        return list(map(self.shared.resolve, self.graph.outputs))

    def prune(self) -> None:
        self.sweep()
        self.nodes = live_nodes(self.nodes, self.outputs)


def live_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """Those of the sorted nodes that lead to an output. One with no outputs is there for its effect."""
    read, live = set(outputs), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.outputs) or not node.outputs:
            live.append(node)
            read.update(node.inputs)
            read.discard("")
    return live[::-1]


def _likeness(array: Any) -> object:
    """Equal for small constants that hold the same bits."""
    if array is None or array.size > MAX_CARRIED or array.dtype.kind == "O":
        return None
    return array.dtype, array.shape, array.tobytes()
