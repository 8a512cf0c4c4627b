"""Give modules their paths and tensors their names, and so turn the tape into a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate

from torch.nn import Module

from foreshape.analyses.layers import LayerCall
from foreshape.graph import Memory, Node
from foreshape.torch.dry.building import building_steps
from foreshape.torch.dry.modules import Modules, Weight
from foreshape.torch.dry.nodes import DryGraph, DryNode
from foreshape.torch.dry.tape import Layer, Tape, without_elements
from foreshape.types import Type


class Naming:
    def __init__(
        self, tape: Tape, modules: Modules, inputs: Mapping[int, str], outputs: Sequence[tuple[str, int]] = ()
    ) -> None:
        self._tape, self._modules = tape, modules
        self._constants: list[int] = []
        self._taken: set[str] = set()
        self._paths = module_paths(modules.met.values(), tape.layers)
        for layer in tape.layers:
            layer.path = self._paths[id(layer.module)]
        self._skipped = building_steps(tape, modules.weights, modules.built_by, [i for _, i in outputs])
        self.names: dict[int, str] = {index: self._unique(name) for index, name in inputs.items()}
        self.graph = DryGraph({self.names[index]: tape.types[index] for index in inputs}, {}, [], [])
        self._weights: dict[int, int] = {}  # by the owner of its storage
        self._name_weights()
        for index, name in tape.constant_names.items():
            self._add_constant(index, name)
        self._results: dict[int, str] = {}
        for name, index in outputs:
            if index not in self._results and index not in self.names:
                self._results[index] = self._unique(name)
        self.graph.nodes = self._nodes()
        self.graph.outputs = [self.name(index) for _, index in outputs]
        self.graph.layers = [self._layer_call(layer) for layer in tape.layers]
        self.graph.memory = self._memory()
        self.graph.tensors = {self.names[i]: partial(tape.data_of, i) for i in self._constants}
        if roles := tape.roles:
            self.graph.roles = {
                name: roles[tape.owners[i]] for i, name in self.names.items() if tape.owners[i] in roles
            }

    def name(self, index: int) -> str:
        """A tensor that no node makes is a constant; or a weight, as it was at some stage of being built."""
        if index not in self.names:
            tape = self._tape
            weight = self._weights.get(tape.owners[index])
            if weight is not None and without_elements(tape.types[weight]) is without_elements(
                tape.types[index]
            ):
                return self.names[weight]
            self._add_constant(index, f"constant_{index}")
        return self.names[index]

    def types(self) -> dict[str, Type]:
        types = self._tape.types
        return {name: types[index] for index, name in self.names.items()}

    def _unique(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    def _add_constant(self, index: int, name: str) -> str:
        name = self.names[index] = self._unique(name)
        self.graph.constants[name] = self._tape.types[index]
        self._constants.append(index)
        return name

    def _name_weights(self) -> None:
        tape, graph = self._tape, self.graph
        order = {key: i for i, key in enumerate(self._paths)}
        made = {
            i
            for p in self._skipped
            for i in range(tape.steps[p][2], tape.steps[p][2] + tape.steps[p][0].output_count)
        }
        buffers, frozen = [], []
        firsts = {
            i: min(tied, key=lambda w: order[id(w.module)]) for i, tied in self._modules.weights.items()
        }
        for index, weight in sorted(firsts.items(), key=lambda item: order[id(item[1].module)]):
            if index not in made and index not in tape.sources:  # it was used, and then overwritten
                index = tape.owners[index]
            if index in self.names or not (index in made or index in tape.sources):
                continue
            name = self._add_constant(index, self._path_of(weight))
            self._weights.setdefault(tape.owners[index], index)
            graph.initializers.append(name)
            if not weight.requires_grad:
                (frozen if weight.is_parameter else buffers).append(name)
        graph.buffers, graph.frozen = buffers, frozen

    def _path_of(self, weight: Weight) -> str:
        return f"{self._paths[id(weight.module)]}.{weight.attribute}".lstrip(".")

    def _nodes(self) -> list[Node]:
        names, results, marks, skipped = self.names, self._results, self._tape.marks, self._skipped
        nodes: list[Node] = []
        for position, (call, inputs, first, site) in enumerate(self._tape.steps):
            if position in skipped:
                continue
            given = [names.get(each) or self.name(each) for each in inputs]
            path = site.layer and site.layer.path
            stem = (
                f"{path}/{call.overload._opname}_{len(nodes)}"
                if path
                else f"{call.overload._opname}_{len(nodes)}"
            )
            if call.output_count == 1:
                made = [names.setdefault(first, results.get(first, stem))]
            else:
                made = [
                    names.setdefault(first + i, results.get(first + i, f"{stem}.{i}"))
                    for i in range(call.output_count)
                ]
            if node := marks.get(position):
                node.inputs, node.outputs, node.site = given, made, site
            nodes.append(node or DryNode(call, given, made, site))
        return nodes

    def _layer_call(self, layer: Layer) -> LayerCall:
        return LayerCall(layer.path, type(layer.module).__name__, [self.name(each) for each in layer.outputs])

    def _memory(self) -> Memory:
        tape, owners = self._tape, self._tape.owners
        holders = {owner: self.names[index] for owner, index in self._weights.items()}
        storages = {}
        for index, name in self.names.items():
            if (holder := holders.setdefault(owners[index], name)) is not name:
                storages[name] = holder
        counts: Sequence[int] = range(len(tape.steps) + 1)
        if self._skipped:
            counts = [0, *accumulate(position not in self._skipped for position in counts)]
        return Memory(
            storages, {holders[o]: counts[after] for o, after in tape.releases.items() if o in holders}
        )


def module_paths(modules: Iterable[Module], layers: Sequence[Layer]) -> dict[int, str]:
    """By id, in the order of a state_dict. The largest tree has no prefix, and others that of their class."""
    modules = list(modules)
    inner = {id(child) for module in modules for child in module._modules.values()}
    callers = {id(layer.module): layer.parent for layer in reversed(layers)}
    trees = [list(module.named_modules()) for module in modules if id(module) not in inner]
    trees.sort(key=lambda tree: (callers.get(id(tree[0][1])) is not None, -len(tree)))
    paths: dict[int, str] = {}
    prefixes: set[str] = set()
    for tree in trees:
        root, prefix = tree[0][1], ""
        if paths:
            caller = callers.get(id(root))
            prefix = stem = f"{paths.get(id(caller and caller.module), '')}.{type(root).__name__}".lstrip(".")
            count = 1
            while prefix in prefixes:
                prefix, count = f"{stem}_{count}", count + 1
            prefixes.add(prefix)
        for path, module in tree:
            paths.setdefault(id(module), f"{prefix}.{path}".strip("."))
    return paths
