"""`foreshape place`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from foreshape.cli import records
from foreshape.cli.figures import MAX_CELL, figure
from foreshape.cli.options import Request, model_options, parse_pairs
from foreshape.cli.output import Name, counted, listing, named, print_json, say, short_table, table

if TYPE_CHECKING:
    from foreshape.analyses.placement import Placement
    from foreshape.analyses.schedule import Schedule
    from foreshape.graph import Node


@click.command("place")
@model_options
@click.option(
    "--device", "--target", "target", default="cuda", show_default=True, help="Where the model runs."
)
@click.option(
    "--pin", "pins", multiple=True, metavar="NAME=DEVICE",
    help="Put an input, weight, output or type of operator elsewhere: mask=cpu,TopK=cpu.",
)  # fmt: skip
@click.option(
    "--all", "whole", is_flag=True, help="List every copy and sync, and the device of every tensor."
)
def command(request: Request, target: str, pins: Sequence[str], whole: bool) -> None:
    """Show where MODEL's tensors lie, every copy and forced sync, and what stops a CUDA graph capture."""
    pinned = parse_pairs(pins, "--pin", "mask=cpu")
    result = request.infer()
    placement = result.place(target, pinned)
    if request.as_json:
        print_json(_record(placement))
        return
    if whole:
        _show_tensors(placement, result.schedule)
    counts = Counter((each.device, each.stream) for each in placement.nodes)
    table(
        [(*where, count) for where, count in counts.most_common()],
        title="Nodes",
        header=("Device", "Stream", "Count"),
        right=[2],
    )
    _show_crossings(placement, result.schedule, whole)
    _show_capture(placement)


def _show_tensors(placement: Placement, schedule: Schedule) -> None:
    streams = {name: each.stream for each in placement.nodes for name in each.node.outputs}
    rows = [
        (name, schedule.types[name], device, streams.get(name, ""))
        for name, device in placement.devices.items()
    ]
    table(rows, title="Tensors", header=("", "Type", "Device", "Stream"))


def _show_crossings(placement: Placement, schedule: Schedule, whole: bool) -> None:
    from foreshape.analyses.cost.units import format_bytes

    width = None if whole else MAX_CELL
    copies = [
        (
            each.tensor,
            each.source,
            each.destination,
            figure(each.bytes, format_bytes, schedule, width),
            _named(each.node),
        )
        for each in placement.copies
    ]
    short_table(copies, "Copies", ("Tensor", "From", "To", "Bytes", "For"), whole)
    syncs = [
        (_named(each.node), figure(each.times, "{:,}".format, schedule, width), Name(each.cause))
        for each in placement.syncs
    ]
    short_table(syncs, "Syncs", ("At", "Times", "Cause"), whole)


def _show_capture(placement: Placement) -> None:
    tally = f"{counted(len(placement.copies), 'copy', 'copies')} and {counted(len(placement.syncs), 'sync')}"
    verdict, color = {
        True: ("nothing stops a CUDA graph capture at fixed sizes", "green"),
        False: ("a CUDA graph cannot capture the run", "red"),
        None: ("operators with no rule may stop a CUDA graph capture", "yellow"),
    }[placement.capturable]
    listed = {(each.node, each.cause) for each in placement.syncs}
    listed |= {(each.node, each.cause) for each in placement.copies}
    listing([each for each in placement.blockers if each not in listed], title="Other obstacles to a capture")
    listing(placement.unchecked, title="Not checked, for want of a rule")
    say(f"{tally}: {verdict}", bold=True, fg=color)


def _named(node: Node | None) -> str:
    return named(node) if node else "an output"


def _record(placement: Placement) -> dict[str, Any]:
    def flat(each: Any) -> dict[str, Any]:
        return {**each._asdict(), **records.of_node(each.node)}

    return {
        "target": placement.target,
        "capturable": placement.capturable,
        "copies": [flat(each) | {"stream": each.stream} for each in placement.copies],
        "syncs": list(map(flat, placement.syncs)),
        "blockers": list(map(flat, placement.blockers)),
        "unchecked": list(map(records.of_node, placement.unchecked)),
        "devices": placement.devices,
        "nodes": list(map(flat, placement.nodes)),
    }
