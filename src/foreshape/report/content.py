"""All that the page shows, as plain data. Tensors, types and formulas go by their place in a list."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from math import inf
from typing import TYPE_CHECKING, Any, Final, Generic, TypeVar

from foreshape.analyses.cost import Cost, Tally
from foreshape.analyses.cost.totals import ACTIVATIONS, FIGURES
from foreshape.analyses.requirements import size_requirements
from foreshape.analyses.schedule import bytes_of
from foreshape.analyses.sharding.layouts import format_layout
from foreshape.analyses.unknowns import describe_bounds, exact_count, find_losses
from foreshape.dims import Assumption, Requirement, symbol
from foreshape.engine.faults import Fault
from foreshape.report.formulas import Formulas
from foreshape.report.origins import Origins
from foreshape.types import Tensor, Type

if TYPE_CHECKING:
    from foreshape.analyses.sharding.plans import ShardPlan

SAMPLE_SIZE: Final = 64  # stands in for a size that is not given, in the plot and the bars only

_Key = TypeVar("_Key", bound=Hashable)


class _Numbering(dict[_Key, int], Generic[_Key]):
    def __missing__(self, key: _Key) -> int:
        self[key] = len(self)
        return self[key]


class Content:
    def __init__(self, cost: Cost) -> None:
        self._cost, self._schedule, self._inference = cost, cost.schedule, cost.schedule.inference
        self._formulas = Formulas(self._schedule.run.unknowns)
        self._types: _Numbering[Type] = _Numbering()
        made = [name for node in self._schedule.nodes for name in node.outputs]
        names = dict.fromkeys([*self._inference.graph.inputs, *made, *self._schedule.types])
        self._rows = {
            name: i for i, name in enumerate(n for n in names if self._schedule.types[n] is not None)
        }

    def gather(
        self, sizes: Mapping[str, int], faults: Iterable[Fault], plan: ShardPlan | None
    ) -> dict[str, Any]:
        """`sizes` are those that the page opens with, and `faults` are what goes wrong at them."""
        inference, cost, graph = self._inference, self._cost, self._inference.graph
        content = {
            "exact": [exact_count(inference), len(graph.producers)],
            "sizes": self._sizes(sizes),
            "fixed": {name: str(size) for name, size in inference.sizes.items()},
            "inputs": self._rows_of(graph.inputs),
            "outputs": self._rows_of(graph.outputs),
            "requirements": self._conditions(size_requirements(inference)),
            "guards": self._conditions(inference.guards),
            "assumptions": [self._assumption(each) for each in inference.run.assumptions.values()],
            "faults": list(map(str, faults)),
            "gaps": list(map(str, cost.gaps)),
            "figures": {name: self._formulas.shown(getattr(cost, name)) for name in FIGURES},
            "modules": self._tallies(cost.by_module),
            "operators": self._tallies(cost.by_operator),
            "nodes": self._nodes(),
            "tensors": self._tensors(),
            "storages": self._storages(),
            "losses": [[str(loss), self._rows_of(loss.tensors)] for loss in find_losses(inference)],
            "plan": None if plan is None else self._plan(plan),
        }
        content["types"] = [self._type(each) for each in self._types]
        return content | {"formulas": self._formulas.rows, "texts": self._formulas.texts}

    def _rows_of(self, names: Iterable[str]) -> list[int]:
        rows = self._rows
        return [rows[name] for name in names if name in rows]

    def _sizes(self, given: Mapping[str, int]) -> list[dict[str, Any]]:
        """The input sizes, then those that data decides and that the figures rest on."""
        inference, facts = self._inference, self._schedule.run.facts
        notes = dict.fromkeys(inference.free_sizes, "")
        for each in self._cost.unknowns:
            if each.definition is None:
                notes[str(each.symbol)] = f"{describe_bounds(each.symbol, inference)}: {each.cause}"
        found = []
        for name, note in notes.items():
            unknown = self._schedule.run.unknowns.get(name)
            low, high = facts.bounds(unknown.symbol if unknown else symbol(name))
            sample = min(
                max(1 if "batch" in name.lower() else SAMPLE_SIZE, low), high if high != inf else 1 << 62
            )
            found.append(
                {"name": name, "note": note, "value": str(given.get(name, "")), "sample": str(int(sample))}
            )
        return found

    def _conditions(self, requirements: Iterable[Requirement]) -> list[list[Any]]:
        return [
            [
                str(each.condition),
                self._formulas.condition(each.condition),
                each.node.label if each.node else each.reason,
            ]
            for each in requirements
        ]

    def _assumption(self, each: Assumption) -> list[Any]:
        options = None if each.condition is None else self._formulas.condition(each.condition)
        return [each.statement, options, each.node.label if each.node else ""]

    def _tallies(self, tallies: Mapping[str, Tally]) -> list[list[Any]]:
        return [[name, nodes, *map(self._formulas.shown, rest)] for name, (nodes, *rest) in tallies.items()]

    def _nodes(self) -> dict[str, Any]:
        nodes = self._schedule.nodes
        words: _Numbering[str] = _Numbering()
        return {
            "names": [node.name for node in nodes],
            "operators": [words[node.call.name] for node in nodes],
            "modules": list(map(words.__getitem__, self._schedule.modules)),
            "locations": [words[node.location] for node in nodes],
            "inputs": [self._rows_of(node.inputs) for node in nodes],
            "words": list(words),
        }

    def _tensors(self) -> dict[str, Any]:
        schedule, inference = self._schedule, self._inference
        makers = {name: i for i, node in enumerate(schedule.nodes) for name in node.outputs}
        origins, chains = Origins(inference), _Numbering[tuple[int, ...]]()
        storages = self._cost.liveness.storages
        return {
            "names": list(self._rows),
            "types": [self._types[schedule.types[name]] for name in self._rows],
            "makers": [makers.get(name, -1) for name in self._rows],
            "storages": [self._rows.get(storages.get(name, ""), -1) for name in self._rows],
            "origins": [chains[origins.of(name, inference.types.get(name))] for name in self._rows],
            "chains": list(chains),
            "steps": [
                [
                    self._formulas.shown(size),
                    self._rows[place.tensor],
                    place.position,
                    place.is_element,
                    sources,
                ]
                for size, place, sources in origins.steps
            ],
        }

    def _type(self, each: Type) -> list[Any]:
        """Its text, its bytes, and for a tensor of known rank its dtype and sizes."""
        row = [str(each), self._formulas.shown(bytes_of(each))]
        if isinstance(each, Tensor) and each.shape is not None:
            row += [each.dtype, list(map(self._formulas.shown, each.shape))]
        return row

    def _storages(self) -> dict[str, Any]:
        liveness, kinds = self._cost.liveness, self._cost.kinds
        words: _Numbering[str] = _Numbering()
        return {
            "bytes": list(map(self._formulas.add, liveness.sizes.values())),
            "births": list(liveness.births.values()),
            "deaths": list(liveness.deaths.values()),
            "kinds": [words[kinds.get(name, ACTIVATIONS)] for name in liveness.births],
            "words": list(words),
        }

    def _plan(self, plan: ShardPlan) -> dict[str, Any]:
        shown, memory = self._formulas.shown, plan.memory()
        return {
            "mesh": str(plan.mesh),
            "at": {name: str(size) for name, size in plan.at.items()},
            "figures": [shown(each) for each in (plan.bytes, memory.weight_bytes, memory.peak_bytes)],
            "requirements": self._conditions(plan.requirements),
            "collectives": [
                [
                    each.kind,
                    self._rows[each.tensor],
                    each.mesh_axis,
                    *map(format_layout, (each.before, each.after)),
                    shown(each.bytes),
                ]
                for each in plan.collectives
            ],
            "tensors": {
                self._rows[name]: [format_layout(each.layout), self._types[plan.piece(name)]]
                for name, each in plan.items()
                if each.is_sharded
            },
        }
