"""How often the bodies of the higher-order operators run."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from foreshape.analyses.schedule import Entry
from foreshape.analyses.schedule.repeats import branches
from foreshape.dims import unknown
from foreshape.graph import Graph, Node
from foreshape.rules.elementwise import cast
from foreshape.rules.values import uniform
from foreshape.torch.calls import Slot
from foreshape.types import Tensor, Type

COND: Final = "higher_order::cond"

_Types = Mapping[str, Type]


def entries_of(node: Node, types: _Types, bodies: Mapping[Graph, _Types]) -> Sequence[Entry]:
    call: Any = node.call
    names = iter(node.inputs)
    # For each argument, the tensors that it holds; "" where it holds a plain number.
    arguments = [
        [next(names) if type(leaf) is Slot else "" for leaf in (each if type(each) is tuple else (each,))]
        for each in call.template[0]
    ]
    if call.name == COND:
        predicate = types.get(arguments[0][0])
        flag: Any = uniform(cast(predicate, "bool")) if isinstance(predicate, Tensor) else None
        return branches(
            flag, *[Entry.of(body, arguments[3]) if body in bodies else None for body in call.bodies]
        )
    if not all(body in bodies for body in call.bodies):
        return ()
    if call.name == "higher_order::while_loop":
        turns = unknown("data decides when a loop stops", "turns")
        test, body = (Entry.of(each, [*node.outputs, *arguments[3]]) for each in call.bodies)
        return [
            test._replace(times=turns + 1, is_loop=True, has_test=True),
            body._replace(times=turns, is_loop=True),
        ]
    rows = types[arguments[-2][0]]  # of map_impl and scan alike
    if not isinstance(rows, Tensor) or not rows.shape:
        return ()
    tensors = [name for held in arguments[1:] for name in held]
    return [Entry.of(call.bodies[0], tensors)._replace(times=rows.shape[0], is_loop=True)]
