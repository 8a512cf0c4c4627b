"""What ATen's operators cost, and where they run. It is loaded only for cost, placement and sharding."""

from operator import attrgetter
from typing import Any, Final

from foreshape.analyses.cost.conventions import FREE
from foreshape.analyses.schedule import HOST, Dialect, Traits
from foreshape.analyses.schedule.traits import BUFFERS, stated_by
from foreshape.graph import Call, Graph
from foreshape.torch.calls import NUMBER, AtenCall, Slot, TemplateCall, has_rule
from foreshape.torch.costs import arithmetic, control, residence


def traits_of(call: Call) -> Traits:
    if call.name.startswith(("python::", "export::")):  # arithmetic and checks on sizes
        return Traits(FREE, device=HOST, unread=lambda *numbers: range(len(numbers)), sync="")
    if not isinstance(call, TemplateCall):
        return Traits(has_rule=False)
    slots = [_slots_in(each) for each in (*call.template[0], *call.template[1].values())]
    positions = iter(range(sum(map(len, slots))))
    places = [[next(positions) for _ in held] for held in slots]
    if isinstance(call, AtenCall):
        traits = residence.traits_of(call)._replace(flops=arithmetic.flops_of(call))
        traits = traits._replace(has_rule=has_rule(call.overload) or call.name.startswith("aten::"))
    else:
        traits = Traits(host_inputs=(0,) if call.name == control.COND else None, has_rule=bool(call.bodies))
    # A number that the graph computes is passed by value.
    by_value = [i for i, held in enumerate(slots) if held and all(slot is NUMBER for slot in held)]
    return stated_by(call, traits._replace(places=places, unread=[*(traits.unread or ()), *by_value]))


def _slots_in(argument: Any) -> list[Slot]:
    return [each for each in (argument if type(argument) is tuple else (argument,)) if type(each) is Slot]


def roles_of(graph: Graph) -> dict[str, str]:
    """An activation is saved if the backward pass uses what the forward pass made."""
    storage_of = (graph.memory.storages if graph.memory else {}).get
    made: set[str] = set()
    roles: dict[str, str] = {}
    for node in graph.nodes:
        if getattr(node, "is_backward", False):
            roles.update(
                {name: "saved activations" for name in node.inputs if storage_of(name, name) in made}
            )
        else:
            made.update(node.outputs)
    roles.update(dict.fromkeys(graph.constants.keys() - set(graph.initializers), BUFFERS))
    roles.update(dict.fromkeys(getattr(graph, "buffers", ()), BUFFERS))
    return roles | dict(getattr(graph, "roles", {}))


DIALECT: Final = Dialect(
    traits_of,
    control.entries_of,
    attrgetter("module"),
    is_function=lambda _: False,
    is_eager=True,
    roles_of=roles_of,
    is_read=lambda node: getattr(node, "is_read", False),
)
