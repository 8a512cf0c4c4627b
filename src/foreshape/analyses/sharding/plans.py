"""A sharding plan: each tensor's layout, the collectives, and the memory on each rank."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Final

from foreshape.analyses.lookup import NoSuchTensor
from foreshape.analyses.schedule import Schedule
from foreshape.analyses.sharding.collectives import Collective, collectives_on, steps_of
from foreshape.analyses.sharding.layouts import format_layout
from foreshape.analyses.sharding.memory import RankMemory, memory_of
from foreshape.analyses.sharding.narrowing import slice_early
from foreshape.analyses.sharding.pieces import Sharded, block_conditions
from foreshape.analyses.sharding.search import Problem, solve
from foreshape.dims import Comparison, Dim, Requirement, Run, total
from foreshape.graph import Node
from foreshape.types import Tensor, Type

EVEN: Final = "the plan cuts an axis that must divide evenly"


class ShardPlan(Mapping[str, Sharded]):
    """How each tensor lies on the mesh, by name."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule = problem, schedule
        self.inference, self.mesh, self.at = problem.inference, problem.setting.mesh, problem.setting.at
        made = self.inference.graph.producers
        with schedule.scratch():
            choices = solve(problem)
            self._layouts = slice_early(problem, choices)
        self._layouts.update({name: pin for name, pin in problem.pins.items() if name not in made})
        self.steps = dict(
            steps_of(problem, choices, self._layouts)
        )  # of the nodes that touch a sharded tensor

    def __getitem__(self, name: str) -> Sharded:
        if name not in self.inference.types:
            raise NoSuchTensor(name, self.inference.types)
        return Sharded(self.inference.types[name], self._layouts.get(name, self.mesh.whole), self.mesh)

    def __contains__(self, name: object) -> bool:
        return name in self.inference.types

    def __iter__(self) -> Iterator[str]:
        return iter(self.inference.types)

    def __len__(self) -> int:
        return len(self.inference.types)

    def piece(self, name: str, rank: int = 0) -> Type:
        """What one rank holds of a tensor, simplified with all that the model and the plan require."""
        with self._run:
            return self[name].piece(rank)

    @cached_property
    def collectives(self) -> list[Collective]:
        """In the order in which they run."""
        types = self.inference.types
        return [
            each
            for node, step in self.steps.items()
            for transfers, reader in ((step.before, node), (step.after, None))
            for name, route in transfers.values()
            for each in collectives_on(route, name, types[name], self.mesh, reader)
        ]

    @property
    def bytes(self) -> Dim:
        """Sent in one run, by all ranks together."""
        return total(each.bytes for each in self.collectives)

    @cached_property
    def requirements(self) -> list[Requirement]:
        """What the plan needs of the sizes, beyond what the model does."""
        found: dict[Comparison, Node | None] = {}
        with self.schedule.scratch() as run:
            for name, layout in self.problem.pins.items():
                truths = block_conditions(tuple(self.inference.types[name].sizes()), layout, self.mesh)
                found.update(dict.fromkeys(self.problem.setting.open_conditions(truths) or ()))
            for node, step in self.steps.items():
                found.update({each: node for each in step.choice.conditions if each not in found})
            fresh = []
            for condition, cause in found.items():
                if not run.facts.proves(condition):
                    run.facts.learn(condition)
                    fresh.append(Requirement(condition, EVEN, cause))
        return fresh

    @cached_property
    def unsplit(self) -> list[Node]:
        """The nodes for which a tensor is made whole because their operator has no axis map."""
        readers = dict.fromkeys(each.node for each in self.collectives)
        return [node for node in readers if node and not self.problem.site(node).has_axes]

    def memory(self, rank: int = 0) -> RankMemory:
        """The first rank needs the most."""
        with self._run:
            return memory_of(self.schedule, self.mesh, self._layouts, self.steps, rank)

    @cached_property
    def _run(self) -> Run:
        """It knows what the plan requires."""
        run = self.schedule.scratch()
        for each in self.requirements:
            run.facts.learn(each.condition)
        return run

    def to_dict(self, rank: int = 0) -> dict[str, Any]:
        """Plain data, in which a size is a number or the text of a formula. Whole tensors are left out."""
        memory = self.memory(rank)
        return {
            "mesh": dict(zip(self.mesh.names, self.mesh.shape)),
            "uneven": "balanced" if self.mesh.is_balanced else "dtensor",
            "at": self.at,
            "rank": rank,
            "tensors": {name: self._tensor_record(name, rank) for name in self if self[name].is_sharded},
            "collectives": list(map(_collective_record, self.collectives)),
            "bytes": _plain(self.bytes),
            "weight_bytes": _plain(memory.weight_bytes),
            "peak_bytes": _plain(memory.peak_bytes),
            "requirements": [str(each.condition) for each in self.requirements],
            "unsplit": [{"node": node.label, "operator": node.call.name} for node in self.unsplit],
        }

    def _tensor_record(self, name: str, rank: int) -> dict[str, Any]:
        whole, piece = self[name], self.piece(name, rank)
        assert isinstance(whole.type, Tensor)
        return {
            "dtype": whole.type.dtype,
            "shape": list(map(_plain, whole.type.sizes())),
            "placements": whole.placements,
            "piece": list(map(_plain, piece.sizes())),
        }

    def __repr__(self) -> str:
        kinds = Counter(each.kind for each in self.collectives)
        listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
        return f"Plan on {self.mesh}: " + (
            f"{listed}; {self.bytes} bytes sent" if kinds else "nothing is sent"
        )


def _collective_record(each: Collective) -> dict[str, Any]:
    return {
        "kind": each.kind,
        "tensor": each.tensor,
        "mesh_axis": each.mesh_axis,
        "before": format_layout(each.before),
        "after": format_layout(each.after),
        "bytes": _plain(each.bytes),
        "node": each.node and each.node.label,
    }


def _plain(size: Dim) -> int | str:
    return size if isinstance(size, int) else str(size)
