"""Hold all that foreshape says of one random model against onnxruntime."""

from typing import NamedTuple

from support.fuzzing.builder import replaced
from support.fuzzing.models import random_arithmetic, random_feeds, random_model, random_sizes

import foreshape as fs
from foreshape.dims import substitute_in
from foreshape.engine.inference import infer_graph
from foreshape.onnx.runtime import Refusal, Session
from foreshape.onnx.verify import audit_inference, hold_inference, inferred_claims

ARITHMETIC_EVERY = 8


class Outcome(NamedTuple):
    runs: int = 0  # the sizes at which onnxruntime ran it
    tensors: int = 0  # held, over all runs
    excused: int = 0  # runs that are outside the promise
    findings: tuple = ()


def case_of(seed):
    """A model, and the sizes to run it at."""
    if seed % ARITHMETIC_EVERY == 1:
        return random_arithmetic(seed)
    model = random_model(seed)
    return model, random_sizes(model, seed)


def accepted_runs(session, model, draws, seed):
    """(sizes, feeds, every tensor) for each draw that onnxruntime runs."""
    for sizes in draws:
        feeds = random_feeds(model, sizes, seed)
        try:
            tensors = feeds | session.run(feeds)
        except Refusal:
            continue
        yield sizes, feeds, tensors


def try_seed(seed):
    model, draws = case_of(seed)
    result = fs.infer(model, strict=False)
    claims = inferred_claims(result.inference)
    try:
        session = Session(model, result.inference.graph.producers, threads=1)
    except Refusal:
        return Outcome()
    cautious = result.assumptions and infer_graph(result.inference.graph, cautious=True)
    runs, excused, findings = 0, 0, []
    for sizes, _, tensors in accepted_runs(session, model, draws, seed):
        runs += 1
        found = _contradictions(result, claims, sizes, tensors)
        if cautious:
            found += [f"assuming nothing: {each}" for each in _audited(cautious, sizes, tensors)]
        if found and is_invalid(result.bind(sizes).inference, tensors):
            excused += 1
        elif found:
            findings.append(f"at {sizes}: {found[0]}")
    return Outcome(runs, runs * len(session.names), excused, tuple(findings))


def infer_alone(seed):
    """Our side of the trial, to tell whose fault a crash or a hang was."""
    model, draws = case_of(seed)
    result = fs.infer(model, strict=False)
    for each in (result, *map(result.bind, draws)):
        inferred_claims(each.inference)
        list(each.requirements)


def _contradictions(result, claims, sizes, tensors):
    trial = hold_inference(result.inference, claims, sizes, tensors)
    stated = () if trial.outside else result.requirements
    return [
        *[f"{each.kind}: {each}" for each in trial.contradictions],
        *[f"stated: {each}" for each in stated if substitute_in(each.condition, sizes) is False],
    ]


def _audited(inference, sizes, tensors):
    return audit_inference(inference, inferred_claims(inference), sizes, tensors).contradictions


def is_invalid(inference, tensors):
    """Whether the run is outside the promise."""
    growing = [node for node in inference.graph.nodes if node.call.name in ("Cast", "Mul", "Pow")]
    overflows = any((abs(tensors[node.outputs[0]].astype(float)) >= 2**53).any() for node in growing)
    return overflows or _skipped_a_check(inference, tensors)


def _skipped_a_check(inference, tensors):
    """Concat, Conv, GatherND and Pad skip their checks on an empty input."""
    joins = [node for node in inference.graph.nodes if node.call.name in ("Concat", "ConcatFromSequence")]
    refusals = [(each.node, each.error.reason) for each in inference.faults]
    refusals += [(each.node, each.reason) for each in inference.run.requirements]
    return any(_joins_unlike(node, tensors) for node in joins) or any(
        _may_skip(node, reason, tensors) for node, reason in refusals
    )


def _may_skip(node, reason, tensors):
    if node.call.bodies:  # the tensors inside cannot be seen, so the reason has to do
        return any(each in reason for each in ("not the one joined", "index is out of", "axis is too short"))
    ends = [tensors[name] for name in (*node.inputs[:2], node.outputs[0]) if name in tensors]
    return node.call.name in ("Conv", "GatherND", "Pad") and not all(each.size for each in ends)


def _joins_unlike(node, tensors):
    parts = [tensors[name] for name in node.inputs if name in tensors]
    if node.call.name == "ConcatFromSequence":
        (parts,) = parts
    axis = None if node.call.attributes.get("new_axis") else node.call.attributes["axis"]
    return len({x.shape if axis is None else replaced(x.shape, axis, 0) for x in parts}) > 1
