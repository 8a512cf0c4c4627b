"""What ATen's operators cost, and where they run. It is loaded only for cost, placement and sharding."""

from operator import attrgetter
from typing import Any, Final

from foreshape.analyses.cost.conventions import FREE
from foreshape.analyses.schedule import HOST, Dialect, Traits
from foreshape.analyses.schedule.traits import stated_by
from foreshape.graph import Call
from foreshape.torch.calls import NUMBER, AtenCall, Slot, TemplateCall, has_rule
from foreshape.torch.costs import arithmetic, control, residence


def traits_of(call: Call) -> Traits:
    if not isinstance(call, TemplateCall):
        return Traits(has_rule=False)
    slots = [_slots_in(each) for each in (*call.template[0], *call.template[1].values())]
    positions = iter(range(sum(map(len, slots))))
    places = [[next(positions) for _ in held] for held in slots]
    if isinstance(call, AtenCall):
        traits = residence.traits_of(call)._replace(flops=arithmetic.flops_of(call))
        traits = traits._replace(has_rule=has_rule(call.overload) or call.name.startswith("aten::"))
    elif call.name.startswith(("python::", "export::")):
        traits = Traits(FREE, device=HOST, unread=range(len(slots)), sync="")
    else:
        traits = Traits(host_inputs=(0,) if call.name == control.COND else None, has_rule=bool(call.bodies))
    # A number that the graph computes is passed by value.
    by_value = [i for i, held in enumerate(slots) if held and all(slot is NUMBER for slot in held)]
    return stated_by(call, traits._replace(places=places, unread=[*(traits.unread or ()), *by_value]))


def _slots_in(argument: Any) -> list[Slot]:
    return [each for each in (argument if type(argument) is tuple else (argument,)) if type(each) is Slot]


DIALECT: Final = Dialect(traits_of, control.entries_of, attrgetter("module"), lambda _: False, is_eager=True)
