"""`foreshape place`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from foreshape.cli import records
from foreshape.cli.figures import figure
from foreshape.cli.options import Request, model_options, parse_pairs
from foreshape.cli.output import counted, listing, print_json, say, table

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
@click.option("--all", "whole", is_flag=True, help="List the device of every tensor, and its node's stream.")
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
    _show_crossings(placement, result.schedule)
    _show_capture(placement)


def _show_tensors(placement: Placement, schedule: Schedule) -> None:
    streams = {name: each.stream for each in placement.nodes for name in each.node.outputs}
    rows = [
        (name, schedule.types[name], device, streams.get(name, ""))
        for name, device in placement.devices.items()
    ]
    table(rows, title="Tensors", header=("", "Type", "Device", "Stream"))


def _show_crossings(placement: Placement, schedule: Schedule) -> None:
    from foreshape.analyses.cost.units import format_bytes

    copies = [
        (
            each.tensor,
            each.source,
            each.destination,
            figure(each.bytes, format_bytes, schedule),
            _named(each.node),
        )
        for each in placement.copies
    ]
    table(copies, title="Copies", header=("Tensor", "From", "To", "Bytes", "For"))
    syncs = [
        (_named(each.node), figure(each.times, "{:,}".format, schedule), each.cause)
        for each in placement.syncs
    ]
    table(syncs, title="Syncs", header=("At", "Times", "Cause"))


def _show_capture(placement: Placement) -> None:
    tally = f"{counted(len(placement.copies), 'copy', 'copies')} and {counted(len(placement.syncs), 'sync')}"
    verdict, color = {
        True: ("nothing stops a CUDA graph capture at fixed sizes", "green"),
        False: ("a CUDA graph cannot capture the run", "red"),
        None: ("operators with no rule may stop a CUDA graph capture", "yellow"),
    }[placement.capturable]
    listed = {(each.node, each.cause) for each in placement.syncs}
    listing([each for each in placement.blockers if each not in listed], title="Other obstacles to a capture")
    listing(placement.unchecked, title="Not checked, for want of a rule")
    say(f"{tally}: {verdict}", bold=True, fg=color)


def _named(node: Node | None) -> str:
    if node is None:
        return "an output"
    return f"{node.label} ({node.call.name})" + (f", {node.location}" if node.location else "")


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
