"""Hold all that foreshape says of one random model against onnxruntime."""

from typing import NamedTuple

import numpy as np

import foreshape as fs
from foreshape.dims import substitute_in
from foreshape.onnx.runtime import Refusal, Session
from foreshape.onnx.verify import hold_inference, inferred_claims
from support.fuzzing.builder import replaced
from support.fuzzing.models import random_feeds, random_model, random_sizes


class Outcome(NamedTuple):
    runs: int = 0  # the sizes at which onnxruntime ran it
    tensors: int = 0  # held, over all runs
    excused: int = 0  # runs that are outside the promise
    findings: tuple = ()


def try_seed(seed):
    model = random_model(seed)
    result = fs.infer(model, strict=False)
    claims = inferred_claims(result.inference)
    try:
        session = Session(model, result.inference.graph.producers, threads=1)
    except Refusal:
        return Outcome()
    runs, excused, findings = 0, 0, []
    for sizes in random_sizes(model, seed):
        feeds = random_feeds(model, sizes, seed)
        try:
            tensors = feeds | session.run(feeds)
        except Refusal:
            continue
        runs += 1
        found = _contradictions(result, claims, sizes, tensors)
        if found and _is_invalid(result.bind(sizes).inference, tensors):
            excused += 1
        elif found:
            findings.append(f"at {sizes}: {found[0]}")
    return Outcome(runs, runs * len(session.names), excused, tuple(findings))


def infer_alone(seed):
    """Our side of the trial, to tell whose fault a crash or a hang was."""
    model = random_model(seed)
    result = fs.infer(model, strict=False)
    for each in (result, *map(result.bind, random_sizes(model, seed))):
        inferred_claims(each.inference)
        list(each.requirements)


def _contradictions(result, claims, sizes, tensors):
    trial = hold_inference(result.inference, claims, sizes, tensors)
    stated = () if trial.outside else result.requirements
    return [
        *[f"{each.kind}: {each}" for each in trial.contradictions],
        *[f"stated: {each}" for each in stated if substitute_in(each.condition, sizes) is False],
    ]


def _is_invalid(inference, tensors):
    """Whether the run is outside the promise."""
    return _skipped_a_check(inference, tensors) or any(
        _casts_infinity(node, tensors) for node in inference.graph.nodes if node.call.name == "Cast"
    )


def _casts_infinity(node, tensors):
    """The spec leaves the result undefined, and sums of what comes out overflow."""
    source, result = tensors.get(node.inputs[0], 0), tensors[node.outputs[0]]
    return result.dtype == np.int64 and not np.isfinite(source).all()


def _skipped_a_check(inference, tensors):
    """Concat and GatherND skip their checks on an empty input."""
    joins = [node for node in inference.graph.nodes if node.call.name in ("Concat", "ConcatFromSequence")]
    refusals = [(each.node, each.error.reason) for each in inference.faults]
    refusals += [(each.node, each.reason) for each in inference.run.requirements]
    return any(_joins_unlike(node, tensors) for node in joins) or any(
        _may_skip(node, reason, tensors) for node, reason in refusals
    )


def _may_skip(node, reason, tensors):
    if node.call.bodies:  # the tensors inside cannot be seen, so the reason has to do
        return "not the one joined" in reason or "index is out of range" in reason
    return node.call.name == "GatherND" and not tensors[node.outputs[0]].size


def _joins_unlike(node, tensors):
    parts = [tensors[name] for name in node.inputs if name in tensors]
    if node.call.name == "ConcatFromSequence":
        (parts,) = parts
    axis = None if node.call.attributes.get("new_axis") else node.call.attributes["axis"]
    return len({x.shape if axis is None else replaced(x.shape, axis, 0) for x in parts}) > 1
