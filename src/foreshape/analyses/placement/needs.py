"""What one step asks of its place, worked out once for all the nodes that share it."""

from collections.abc import Sequence
from typing import NamedTuple

from foreshape.analyses.cost.work import is_view
from foreshape.analyses.schedule import HOST, Step
from foreshape.analyses.schedule.traits import SIZED_BY_DATA
from foreshape.dims import is_exact, symbols_of
from foreshape.types import MAX_CARRIED, Tensor, Type


class Needs(NamedTuple):
    device: str | None
    stream: str | None
    host_inputs: Sequence[int]
    device_inputs: Sequence[int]  # those read where it runs
    copied: Sequence[int]
    sync: str
    is_view: bool
    is_small: bool  # all that it makes is of a size with a shape


def needs_of(step: Step) -> Needs:
    host_inputs, unread = step.positions("host_inputs"), step.positions("unread")
    others = [
        i for i, each in enumerate(step.inputs) if each is not None and i not in (*host_inputs, *unread)
    ]
    reads_text = any(getattr(each, "dtype", "") == "string" for each in (*step.inputs, *step.outputs))
    sync = _text(step, "sync")
    return Needs(
        device=_text(step, "device") or (HOST if reads_text and not step.traits.is_link else None),
        stream=_text(step, "stream"),
        host_inputs=host_inputs,
        device_inputs=others,
        copied=step.positions("copied"),
        sync=_sized_by_data(step, host_inputs) if sync is None else sync,
        is_view=is_view(step),
        is_small=all(is_small(each) for each in step.outputs if each is not None),
    )


def is_small(each: Type | None) -> bool:
    count = each.count if isinstance(each, Tensor) and each.shape is not None else None
    return isinstance(count, int) and count <= MAX_CARRIED


def _text(step: Step, part: str) -> str | None:
    stated = step.ask(part)
    if stated is not None and not isinstance(stated, str):
        raise step.misstated(part, "a name", stated)
    return stated


def _sized_by_data(step: Step, host_inputs: Sequence[int]) -> str:
    """A size that its rule makes up is one that the kernel must find, and then tell the host."""
    if not step.traits.has_rule or host_inputs or any(getattr(e, "shape", ()) is None for e in step.inputs):
        return ""
    given = {symbol for each in step.inputs if each for size in each.sizes() for symbol in symbols_of(size)}
    made = {symbol for each in step.outputs if each for size in each.sizes() for symbol in symbols_of(size)}
    return "" if all(is_exact(each.expr) for each in made - given) else SIZED_BY_DATA
