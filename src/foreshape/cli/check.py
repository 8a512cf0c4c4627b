"""`foreshape check`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from foreshape.cli import records
from foreshape.cli.options import Request, model_options
from foreshape.cli.output import GUARDS, list_assumptions, listing, print_json, say, show_conditions

if TYPE_CHECKING:
    from foreshape.analyses.check import Check
    from foreshape.api.result import Result


@click.command("check")
@model_options
def command(request: Request) -> None:
    """Show what MODEL requires of its input sizes, and whether it runs at those given with --dim.

    The exit status is 1 if it cannot run.
    """
    result = request.infer(strict=False)
    found = result.check()
    if request.as_json:
        print_json(_record(request, found))
    else:
        _show(request, result, found)
    if found.runs is False:
        raise click.exceptions.Exit(1)


def _show(request: Request, result: Result, found: Check) -> None:
    from foreshape.analyses.check import format_sizes

    say(found.verdict, bold=True, fg={True: "green", False: "red", None: "yellow"}[found.runs])
    listing(found.faults, title="Faults", limit=len(found.faults))
    show_conditions("Requirements not met", found.broken)
    listing([format_sizes(sizes) for sizes in found.nearest], title="Nearest sizes that work")
    show_conditions("Requirements", found.requirements)
    show_conditions(GUARDS, found.guards)
    show_conditions("Undecided, since they hold unknown sizes", found.undecided)
    shown = {size.name for each in found.undecided for size in each.condition.symbols}
    for unknown in (each for each in result.unknowns if str(each.symbol) in shown):
        say(f"    {unknown.symbol}: {unknown.cause}")
    listing(found.unchecked, title="Not checked")
    listing(found.stale, title="Stale declarations")
    list_assumptions(found.assumptions, given=request.assume)


def _record(request: Request, found: Check) -> dict[str, Any]:
    return {
        "runs": found.runs,
        "sizes": found.sizes,
        "faults": [records.of_fault(each) for each in found.faults],
        "broken": [records.of_requirement(each) for each in found.broken],
        "nearest": found.nearest,
        "requirements": [records.of_requirement(each) for each in found.requirements],
        "emptied": found.emptied,
        "guards": [records.of_requirement(each) for each in found.guards],
        "undecided": [records.of_requirement(each) for each in found.undecided],
        "unchecked": [{**records.of_node(each.node), "reason": each.reason} for each in found.unchecked],
        "stale": [each._asdict() for each in found.stale],
        "given": list(request.assume),
        "assumptions": [records.of_assumption(each) for each in found.assumptions],
    }
