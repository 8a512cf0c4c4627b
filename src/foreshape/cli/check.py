"""`foreshape check`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from foreshape.cli import records
from foreshape.cli.options import Request, model_options
from foreshape.cli.output import listing, print_json, say, table

if TYPE_CHECKING:
    from foreshape.analyses.check import Check
    from foreshape.dims import Requirement


@click.command("check")
@model_options
def command(request: Request) -> None:
    """Show what MODEL requires of its input sizes, and whether it runs at those given with --dim.

    The exit status is 1 if it cannot run.
    """
    found = request.infer(strict=False).check()
    if request.as_json:
        print_json(_record(request, found))
    else:
        _show(request, found)
    if found.runs is False:
        raise click.exceptions.Exit(1)


def _show(request: Request, found: Check) -> None:
    from foreshape.analyses.check import format_sizes

    say(found.verdict, bold=True, fg={True: "green", False: "red", None: "yellow"}[found.runs])
    listing(found.faults, title="Faults", limit=len(found.faults))
    _show_conditions("Requirements not met", found.broken)
    listing([format_sizes(sizes) for sizes in found.nearest], title="Nearest sizes that work")
    _show_conditions("Requirements", found.requirements)
    _show_conditions("Guards: the code takes another path at other sizes", found.guards)
    listing(found.undecided, title="Undecided, since these sizes depend on data")
    listing(found.unchecked, title="Not checked")
    listing(found.stale, title="Stale declarations")
    listing([*[f"{text}, as given" for text in request.assume], *found.assumptions], title="Assumptions")


def _show_conditions(title: str, requirements: Sequence[Requirement]) -> None:
    rows = [
        (each.condition, f"{each.node.label} ({each.node.call.name})" if each.node else each.reason)
        for each in requirements
    ]
    table(rows, title=title)


def _record(request: Request, found: Check) -> dict[str, Any]:
    return {
        "runs": found.runs,
        "sizes": found.sizes,
        "faults": [records.of_fault(each) for each in found.faults],
        "broken": [records.of_requirement(each) for each in found.broken],
        "nearest": found.nearest,
        "requirements": [records.of_requirement(each) for each in found.requirements],
        "guards": [records.of_requirement(each) for each in found.guards],
        "undecided": [records.of_requirement(each) for each in found.undecided],
        "unchecked": [{**records.of_node(each.node), "reason": each.reason} for each in found.unchecked],
        "stale": [each._asdict() for each in found.stale],
        "given": list(request.assume),
        "assumptions": [records.of_assumption(each) for each in found.assumptions],
    }
