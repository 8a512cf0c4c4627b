"""Run a model in onnxruntime, and hold every claim against what comes out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

from onnx import ModelProto

from foreshape.dims import Assumption, substitute
from foreshape.engine.inference import Inference
from foreshape.errors import ModelError, UsageError
from foreshape.onnx.annotations import declared_claims, formulas_in
from foreshape.onnx.audit import Audit, Contradiction, Definition
from foreshape.onnx.feeds import Feeds, read_feeds, sizes_of
from foreshape.onnx.reading import OnnxGraph
from foreshape.onnx.runtime import Refusal, Session
from foreshape.onnx.sampling import bound_at, make_feeds, sample_sizes
from foreshape.onnx.weights import with_weights
from foreshape.types import Type

MAX_RUNS: Final = 100
MAX_SHOWN: Final = 8  # contradictions, in a repr


@dataclass(frozen=True)
class Trial:
    """One run. Where it is `outside` some assumptions, only the result bound to its sizes was held."""

    sizes: dict[str, int]
    tensors: int = 0  # how many were held
    contradictions: list[Contradiction] = field(default_factory=list)
    refusal: str | None = None  # why onnxruntime would not run it
    outside: list[Assumption] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.refusal is None and not self.contradictions

    @property
    def verdict(self) -> str:
        if self.refusal is not None:
            return "onnxruntime refused it"
        return f"tensors: {self.tensors:,}, wrong claims: {len(self.contradictions):,}"


@dataclass(frozen=True, repr=False)
class Verification:
    """True where every run ran, and contradicted nothing."""

    trials: list[Trial]

    @property
    def passed(self) -> bool:
        return all(trial.passed for trial in self.trials)

    @property
    def contradictions(self) -> list[Contradiction]:
        return [each for trial in self.trials for each in trial.contradictions]

    @property
    def verdict(self) -> str:
        if self.contradictions:
            return "Some claims are wrong."
        return "Every claim holds." if self.passed else "Not verified: onnxruntime refused a run."

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        runs = [f"at {trial.sizes}: {trial.refusal or trial.verdict}" for trial in self.trials]
        return "\n  ".join([self.verdict, *runs, *map(str, self.contradictions[:MAX_SHOWN])])


def verify_model(
    model: ModelProto,
    inference: Inference,
    *,
    feeds: Sequence[Feeds] = (),
    runs: int = 3,
    seed: int = 0,
    annotations: bool = False,
) -> Verification:
    """Run it on each of `feeds`, or else at `runs` sampled sizes. `annotations` holds the file's claims."""
    graph = inference.graph
    assert isinstance(graph, OnnxGraph)
    claims = declared_claims(graph) if annotations else inferred_claims(inference)
    if annotations and not claims:
        raise UsageError("the model declares the type of no tensor, so there is no annotation to check")
    cases = [read_feeds(each, inference) for each in feeds] or _sampled(inference, runs, seed)
    input_sizes = [sizes_of(case, inference) for case in cases]
    exposed = [*graph.producers, *graph.defaults]
    session = Session(with_weights(model), exposed, folder=graph.folder, inputs=graph.inputs)
    trials = []
    for case, sizes in zip(cases, input_sizes):
        try:
            tensors = case | session.run(case)
        except Refusal as refusal:
            trials.append(Trial(sizes, refusal=_explained(refusal, inference, sizes)))
            continue
        sizes = sizes_of({name: tensors[name] for name in graph.inputs}, inference)
        hold = _hold_annotations if annotations else hold_inference
        trials.append(hold(inference, claims, sizes, tensors))
    return Verification(trials)


def _sampled(inference: Inference, runs: int, seed: int) -> list[dict[str, Any]]:
    if not 1 <= runs <= MAX_RUNS or seed < 0:
        raise UsageError(f"the number of runs must be from 1 to {MAX_RUNS}, and the seed at least 0")
    samples = sample_sizes(inference.raise_faults(), runs, seed=seed)
    if not samples:
        raise ModelError(
            "found no small sizes that meet the model's requirements; give sizes, or inputs of your own"
        )
    return [make_feeds(inference, sizes, seed=seed + index) for index, sizes in enumerate(samples)]


def _explained(refusal: Refusal, inference: Inference, sizes: Mapping[str, int]) -> str:
    foreseen = bound_at(inference, sizes).faults
    return f"{refusal}\nforeseen at {foreseen[0]}" if foreseen else str(refusal)


def inferred_claims(inference: Inference) -> dict[str, Type]:
    """The type of each input and computed tensor, with all that is known of its elements."""
    names, walk = [*inference.graph.inputs, *inference.graph.producers], inference.walk
    if inference.faults or walk is None:  # past a fault the facts may contradict each other
        return {name: inference.types[name] for name in names}
    for name in names:
        inference.type_with_value(name)
    with inference.run:  # the walk's own types hold the names given to data, which sizes may be formulas in
        return {name: walk.settler.settle(walk.types[name]) for name in names}


def hold_inference(
    inference: Inference, claims: Mapping[str, Type], sizes: dict[str, int], tensors: Mapping[str, Any]
) -> Trial:
    """Hold the formulas, and if they stand, the walk with these sizes as numbers too."""
    audit = audit_inference(inference, claims, sizes, tensors)
    outside = _broken_assumptions(inference, audit)
    contradictions = [] if outside else audit.contradictions
    if sizes and not contradictions:
        bound = bound_at(inference, sizes)
        audit = audit_inference(bound, inferred_claims(bound), {}, tensors)
        beyond = _broken_assumptions(bound, audit)  # those on sizes that depend on data
        outside, contradictions = outside + beyond, [] if beyond else audit.contradictions
    return Trial(sizes, len(inference.graph.producers), contradictions, outside=outside)


def _broken_assumptions(inference: Inference, audit: Audit) -> list[Assumption]:
    assumptions = inference.run.assumptions.values()
    return [each for each in assumptions if each.condition is not None and audit.rules_out(each.condition)]


def audit_inference(
    inference: Inference, claims: Mapping[str, Type], sizes: Mapping[str, int], tensors: Mapping[str, Any]
) -> Audit:
    definitions: dict[str, Definition] = {
        name: partial(substitute, each.definition)
        for name, each in inference.run.unknowns.items()
        if each.definition is not None
    }
    audit = _settled(Audit(sizes, definitions), claims, tensors)
    audit.contradictions += _broken_conditions(inference, audit)
    return audit


def _broken_conditions(inference: Inference, audit: Audit) -> Iterator[Contradiction]:
    for fault in inference.faults:
        yield Contradiction("fault", str(fault.node), f"it runs, and is said not to: {fault.error}")
    broken = [each for each in inference.run.requirements if audit.breaks(each.condition)]
    for each in broken:
        yield Contradiction(
            "requirement", str(each.node), f"it runs, and is said to require {each.condition}"
        )
    facts = () if broken else inference.run.facts.accepted
    for text in sorted(str(condition) for condition in facts if audit.breaks(condition)):
        yield Contradiction("bound", text, f"it is taken to hold, and does not at {audit.known}")


def _hold_annotations(
    inference: Inference, claims: Mapping[str, Type], sizes: dict[str, int], tensors: Mapping[str, Any]
) -> Trial:
    bound = {name: substitute(size, sizes) for name, size in inference.sizes.items()}
    known = sizes | {name: size for name, size in bound.items() if isinstance(size, int)}
    audit = _settled(Audit(known, formulas_in(claims, known)), claims, tensors)
    return Trial(sizes, len(claims), audit.contradictions)


def _settled(audit: Audit, claims: Mapping[str, Type], tensors: Mapping[str, Any]) -> Audit:
    for name, claim in claims.items():
        audit.hold(name, claim, tensors[name])
    audit.settle()
    return audit
