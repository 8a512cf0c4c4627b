"""Whether a model will run at some sizes; and if not, why, and at which sizes it will."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Final, NamedTuple

from foreshape.analyses.entailment import contradict
from foreshape.analyses.nearest import Sizes, broken_by, repairs, roundings
from foreshape.analyses.requirements import data_requirements, size_requirements
from foreshape.analyses.stale import Stale, stale_declarations
from foreshape.analyses.unknowns import is_opaque
from foreshape.dims import Assumption, Requirement
from foreshape.engine.faults import Fault
from foreshape.engine.inference import Inference
from foreshape.errors import ForeshapeError
from foreshape.graph import Node
from foreshape.types import Tensor

MAX_TRIALS: Final = 16  # walks spent on confirming nearby sizes

Rebind = Callable[[Mapping[str, int]], Inference]
"""Walks the model again, with only these of its input sizes as numbers."""


class Unchecked(NamedTuple):
    """A node whose own checks could not be made."""

    node: Node
    reason: str

    def __str__(self) -> str:
        return f"{self.node}: {self.reason}"


@dataclass(frozen=True, repr=False)
class Check:
    sizes: Sizes  # those that were bound
    runs: bool | None  # as far as types and sizes go; None if that rests on anything undecided
    faults: list[Fault]  # in the order of the graph; none follows from another
    broken: list[Requirement]  # what the model requires, and the bound sizes do not meet
    nearest: list[Sizes]  # sizes at which no node fails, nearest first
    requirements: list[Requirement]  # on the sizes that are still free
    undecided: list[Requirement]  # on sizes that depend on data
    unchecked: list[Unchecked]
    guards: list[Requirement]
    stale: list[Stale]
    assumptions: list[Assumption]

    @property
    def verdict(self) -> str:
        at = f" at {format_sizes(self.sizes)}" if self.sizes else ""
        if self.runs is False:
            return f"The model cannot run{at}" + ("." if self.faults else ": no sizes meet its requirements.")
        if self.runs:
            return f"The model runs{at}." if at or self.guards else "The model runs, and requires nothing of its sizes."
        if self.undecided or self.unchecked:
            return f"Undecided{at}: no node is known to fail, but not every check could be made."
        return f"The model runs{at} if its sizes meet the requirements."

    def __repr__(self) -> str:
        parts = [self.faults, self.requirements, self.undecided, self.unchecked, self.stale]
        nearest = [f"Nearest sizes that work: {format_sizes(sizes)}" for sizes in self.nearest[:1]]
        return "\n".join([self.verdict, *[str(each) for part in parts for each in part], *nearest])  # type: ignore[attr-defined]


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def check(inference: Inference, rebind: Rebind) -> Check:
    sizes = {name: size for name, size in inference.sizes.items() if isinstance(size, int)}
    requirements, undecided = size_requirements(inference), data_requirements(inference)
    unchecked = list(_unchecked(inference))
    runs = None if requirements or undecided or unchecked else True
    if inference.faults or contradict([each.condition for each in requirements]):
        runs = False
    broken, nearest = _diagnose(sizes, rebind) if runs is False and sizes else ([], [])
    # At sizes that fail, a declaration cannot be held against anything.
    stale = [] if runs is False and sizes else stale_declarations(inference)
    assumptions = list(inference.run.assumptions.values())
    return Check(
        sizes, runs, inference.faults, broken, nearest, requirements, undecided, unchecked, inference.guards,
        stale, assumptions,
    )  # fmt: skip


def _unchecked(inference: Inference) -> Iterator[Unchecked]:
    """Of a run of nodes whose inputs have no known rank, only the first."""
    types, failed = inference.types, {fault.node for fault in inference.faults}
    yield from (Unchecked(node, "it has no rule") for node in dict.fromkeys(inference.unruled))
    explained = {name for node in (*failed, *inference.unruled) for name in node.outputs}
    for node in inference.graph.nodes:
        opaque = [name for name in node.inputs if is_opaque(types.get(name))]
        if opaque:
            if node.call.operator and not explained.issuperset(opaque):
                name = next(name for name in opaque if name not in explained)
                yield Unchecked(node, f'its input "{name}" is known only as {types[name]}')
            explained.update(opaque, node.outputs)
        elif node not in failed and _turns_on_data(node, inference):
            yield Unchecked(node, "data decides what runs inside it")


def _turns_on_data(node: Node, inference: Inference) -> bool:
    if len(node.call.bodies) < 2:
        return False
    test = inference.type_with_value(node.inputs[0])
    return not isinstance(test, Tensor) or test.value is None


def _diagnose(sizes: Sizes, rebind: Rebind) -> tuple[list[Requirement], list[Sizes]]:
    """The requirements that the sizes break, and the nearest sizes that a fresh walk confirms."""
    try:
        unbound = rebind({})
    except ForeshapeError:
        return [], []
    if unbound.faults:
        return [], []
    requirements = size_requirements(unbound)
    conditions = [each.condition for each in requirements]
    broken = [each for each in requirements if broken_by(sizes, [each.condition])]
    candidates = [each for each in repairs(sizes, conditions) if each != sizes]
    trials = iter(range(MAX_TRIALS))
    answers: dict[tuple[int, ...], bool] = {}

    def works(candidate: Sizes) -> bool:
        key = tuple(candidate.values())
        if key not in answers:
            answers[key] = next(trials, None) is not None and _works(candidate, rebind)
        return answers[key]

    smaller = [each for each in candidates if all(0 < each[n] <= size or each[n] == size for n, size in sizes.items())]
    larger = [each for each in candidates if all(each[name] >= size for name, size in sizes.items())]
    found = [each for group in (candidates, smaller, larger) for each in islice(filter(works, group), 1)]
    guesses = (each for each in roundings(sizes) if not broken_by(each, conditions))
    found = found or list(islice(filter(works, guesses), 1))
    return broken, [each for i, each in enumerate(found) if each not in found[:i]]


def _works(sizes: Sizes, rebind: Rebind) -> bool:
    try:
        inference = rebind(sizes)
    except ForeshapeError:  # such as sizes that an assumption rules out
        return False
    return not inference.faults and not contradict([each.condition for each in size_requirements(inference)])
