"""The ways in which the live tensors may lie after some nodes, each with its cost, and one node's step on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from math import inf
from operator import attrgetter
from typing import Final, NamedTuple

from foreshape.analyses.sharding.layouts import PARTIAL, Layout, Mesh
from foreshape.analyses.sharding.routes import Route, best_route
from foreshape.analyses.sharding.sites import Choice, Fixed, Held, Site, cost_of

_MAX_OPEN: Final = 10  # tensors on which states may differ; on older ones, the cheapest state has its way
_EXAMINED: Final = 2  # times the width: how many of the cheapest candidates are looked at


@dataclass(frozen=True, eq=False)
class Frontier:
    """Interned, and with costs counted from the cheapest: so a repeated layer meets the same ones again."""

    weights: tuple[int, ...]  # of each live tensor, by its slot
    agreed: tuple[Held | None, ...]  # of each slot; None where the states differ
    states: tuple[tuple[int, tuple[Held, ...]], ...]  # the cost, and the slots that differ


class Move(NamedTuple):
    """What a node does to the slots. Tensors that enter take the next slots, and its outputs those after."""

    site: Site
    fixed: Fixed
    entering: tuple[tuple[Layout, int], ...]  # with their weights
    operands: tuple[int, ...]  # the slot of each input that is read
    pins: tuple[Layout | None, ...]  # what each output must become
    weights: tuple[int, ...]  # of the outputs
    read_later: tuple[bool, ...]  # of each slot


class Advance(NamedTuple):
    frontier: Frontier
    kept: tuple[int, ...]  # the old slot of each new one
    cost: int
    trail: tuple[tuple[int, Choice], ...]  # of each state: the state that it came from, and how


class _Candidate(NamedTuple):
    cost: int
    held: tuple[Held, ...]
    parent: int
    choice: Choice


def after_fetching(held: Held, route: Route) -> Held:
    """What was sent is kept for later readers. A slice is not: it is free to take again."""
    sent = [hop.after for hop in route.hops if hop.times]
    return (*held, sent[-1]) if sent and sent[-1] not in held else held


class Beam:
    """Keeps the cheapest few states, of those that no cheaper one can be turned into at no loss."""

    def __init__(self, mesh: Mesh, width: int) -> None:
        self._mesh, self._width = mesh, width
        self._whole: Held = (mesh.whole,)
        self._frontier: Callable[..., Frontier] = cache(Frontier)
        self._advances: dict[tuple[Frontier, Move], Advance | None] = {}
        self._outcomes: dict[tuple[Move, tuple[Held, ...]], list[tuple[int, dict[int, Held], Choice]]] = {}
        self._gap = cache(self._work_out_gap)
        self.start = self._frontier((), (), ((0, ()),))

    def advance(self, frontier: Frontier, move: Move) -> Advance | None:
        """None if no state can meet the pins."""
        if (frontier, move) not in self._advances:
            self._advances[frontier, move] = self._advance(frontier, move)
        return self._advances[frontier, move]

    def _advance(self, frontier: Frontier, move: Move) -> Advance | None:
        weights = (*frontier.weights, *[weight for _, weight in move.entering], *move.weights)
        agreed = [*frontier.agreed, *[(layout,) for layout, _ in move.entering], *[None] * len(move.pins)]
        differing = [slot for slot, each in enumerate(frontier.agreed) if each is None]
        slots = [
            i for i, each in enumerate(agreed) if move.read_later[i] and (each is None or i in move.operands)
        ]
        candidates = []
        for parent, (cost, old) in enumerate(frontier.states):
            held = dict(zip(differing, old))
            key = (move, tuple([agreed[slot] or held[slot] for slot in move.operands]))
            if key not in self._outcomes:
                self._outcomes[key] = list(self._try_choices(*key, weights))
            for price, changes, choice in self._outcomes[key]:
                held.update(changes)
                candidates.append(
                    _Candidate(cost + price, tuple(map(held.__getitem__, slots)), parent, choice)
                )
        best = self._survivors(candidates, [weights[slot] for slot in slots])
        if not best:
            return None
        decided = max(len(slots) - _MAX_OPEN, 0)
        best = [each for each in best if each.held[:decided] == best[0].held[:decided]]
        for slot, column in zip(slots, zip(*[each.held for each in best])):
            agreed[slot] = column[0] if column.count(column[0]) == len(column) else None
        kept = tuple([i for i, each in enumerate(agreed) if move.read_later[i] and each != self._whole])
        open_at, least = [i for i, slot in enumerate(slots) if agreed[slot] is None], best[0].cost
        following = self._frontier(
            tuple([weights[slot] for slot in kept]),
            tuple([agreed[slot] for slot in kept]),
            tuple([(each.cost - least, tuple([each.held[i] for i in open_at])) for each in best]),
        )
        return Advance(following, kept, least, tuple([(each.parent, each.choice) for each in best]))

    def _try_choices(
        self, move: Move, held: tuple[Held, ...], weights: Sequence[int]
    ) -> Iterator[tuple[int, dict[int, Held], Choice]]:
        """For each choice that is possible: its cost, and the slots that it changes."""
        site, first_output = move.site, len(weights) - len(move.pins)
        is_asked = any(pin and PARTIAL in pin for pin in move.pins)
        for choice in site.choices(held, move.fixed, is_asked):
            changes = dict(zip(move.operands, held))
            wanted = [(slot, choice.inputs[position]) for slot, position in zip(move.operands, site.reads)]
            changes.update({first_output + i: (layout,) for i, layout in enumerate(choice.outputs)})
            pinned = [(first_output + i, pin) for i, pin in enumerate(move.pins) if pin]
            cost = len(choice.conditions)
            for slot, layout in (*wanted, *pinned):
                route = best_route(changes[slot], layout, self._mesh.shape)
                if route is None:
                    break
                if route.collectives:
                    cost += cost_of(route, weights[slot])
                    copies = after_fetching(changes[slot], route)
                    changes[slot] = self._whole if self._mesh.whole in copies else copies
            else:
                yield cost, changes | {slot: (pin,) for slot, pin in pinned}, choice

    def _survivors(self, candidates: list[_Candidate], weights: Sequence[int]) -> list[_Candidate]:
        """The cheapest first. Half are chosen as if every live tensor were yet to be made whole.

        By cost alone, states that have only put a collective off would crowd out those that have paid for it.
        """
        distinct: dict[tuple[Held, ...], _Candidate] = {}
        for each in sorted(candidates, key=attrgetter("cost")):
            distinct.setdefault(each.held, each)
        by_cost = list(distinct.values())
        if len(by_cost) == 1 or self._width == 1:
            return by_cost[:1]

        def settled(each: _Candidate) -> float:
            return each.cost + sum(map(self._gap, each.held, repeat(self._whole), weights))

        best: list[_Candidate] = []
        for ranked, room in ((by_cost, self._width // 2), (sorted(by_cost, key=settled), self._width)):
            for each in ranked[: self._width * _EXAMINED]:
                if len(best) == room:
                    break
                if not any(self._dominates(other, each, weights) for other in best):
                    best.append(each)
        return sorted(best, key=attrgetter("cost"))

    def _dominates(self, cheaper: _Candidate, dearer: _Candidate, weights: Sequence[int]) -> bool:
        slack: float = dearer.cost - cheaper.cost
        for held, wanted, weight in zip(cheaper.held, dearer.held, weights):
            if slack < 0:
                return False
            if held is not wanted:
                slack -= self._gap(held, wanted, weight)
        return slack >= 0

    def _work_out_gap(self, held: Held, wanted: Held, weight: int) -> float:
        """The cost of getting the copies that another state has."""
        total = 0
        for layout in wanted:
            route = best_route(held, layout, self._mesh.shape)
            if route is None:
                return inf
            total += cost_of(route, weight)
            held = after_fetching(held, route)
        return total
