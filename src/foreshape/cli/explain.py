"""`foreshape explain`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from foreshape.cli import records
from foreshape.cli.options import Request, model_options
from foreshape.cli.output import complain, print_json, say

if TYPE_CHECKING:
    from foreshape.analyses.explain import Explanation, Step


@click.command("explain")
@model_options
@click.argument("tensors", metavar="[TENSOR]...", nargs=-1)
def command(request: Request, tensors: Sequence[str]) -> None:
    """Show, for each axis of a TENSOR of MODEL, the nodes that made its size.

    A TENSOR may be a glob. Without one, the outputs are explained.
    """
    from foreshape.analyses.lookup import matching

    result = request.infer(strict=False)  # the tensors before a fault are the ones to ask about
    names = matching(tensors, result) or result.inference.graph.outputs
    explanations = [result.explain(name) for name in names]
    if request.as_json:
        print_json({each.tensor: _record(each) for each in explanations})
    else:
        say("\n\n".join(map(str, explanations)))
    if result.faults:
        complain(f"error: {result.faults[0]}")
        raise click.exceptions.Exit(1)


def _record(explanation: Explanation) -> dict[str, Any]:
    return {
        **records.of_type(explanation.type),
        "axes": [[_record_of_step(step) for step in steps] for steps in explanation.axes],
        "unknowns": [records.of_loss(loss) for loss in explanation.losses],
    }


def _record_of_step(step: Step) -> dict[str, Any]:
    place = step.place
    return {
        "size": step.size,
        "number": step.size if isinstance(step.size, int) else step.number,
        "tensor": place.tensor,
        "element" if place.is_element else "axis": place.position,
        **records.of_node(step.node),
    }
