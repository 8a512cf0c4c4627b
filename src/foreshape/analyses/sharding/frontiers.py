"""The ways in which the live tensors may lie after some nodes, each with its cost, and one node's step on."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Final, NamedTuple

from foreshape.analyses.sharding.layouts import PARTIAL, Layout, Mesh
from foreshape.analyses.sharding.routes import Route, best_route
from foreshape.analyses.sharding.sites import Choice, Held, Site, cost_of

_EXAMINED: Final = 4  # times the width: how many of the cheapest candidates are looked at


class Frontier:
    """Interned, and with costs counted from the cheapest: so a repeated layer meets the same ones again."""

    __slots__ = ("states", "weights")

    def __init__(self, weights: tuple[int, ...], states: tuple[tuple[int, tuple[Held, ...]], ...]) -> None:
        self.weights = weights  # of each live tensor, by its slot
        self.states = states


class Move(NamedTuple):
    """What a node does to the slots. Tensors that enter take the next slots, and its outputs those after."""

    site: Site
    is_whole: bool  # whether it must run unsplit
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
        self._frontiers: dict[object, Frontier] = {}
        self._advances: dict[tuple[Frontier, Move], Advance | None] = {}
        self._outcomes: dict[tuple[Move, tuple[Held, ...]], list[tuple[int, dict[int, Held], Choice]]] = {}
        self._gaps: dict[tuple[Held, Held, int], float] = {}
        self.start = self._frontier((), ((0, ()),))

    def advance(self, frontier: Frontier, move: Move) -> Advance | None:
        """None if no state can meet the pins."""
        if (frontier, move) not in self._advances:
            self._advances[frontier, move] = self._advance(frontier, move)
        return self._advances[frontier, move]

    def _advance(self, frontier: Frontier, move: Move) -> Advance | None:
        weights = (*frontier.weights, *[weight for _, weight in move.entering], *move.weights)
        slots = [slot for slot, is_read in enumerate(move.read_later) if is_read]
        entering = [(layout,) for layout, _ in move.entering]
        candidates = []
        for parent, (cost, old) in enumerate(frontier.states):
            held = [*old, *entering]
            key = (move, tuple([held[slot] for slot in move.operands]))
            if key not in self._outcomes:
                self._outcomes[key] = list(self._try_choices(*key, weights))
            for price, changes, choice in self._outcomes[key]:
                state = tuple([changes[slot] if slot in changes else held[slot] for slot in slots])
                candidates.append(_Candidate(cost + price, state, parent, choice))
        best = self._undominated(candidates, [weights[slot] for slot in slots])
        if not best:
            return None
        spread = [i for i in range(len(slots)) if any(each.held[i] != self._whole for each in best)]
        least = best[0].cost
        states = tuple([(each.cost - least, tuple([each.held[i] for i in spread])) for each in best])
        kept = tuple([slots[i] for i in spread])
        trail = tuple([(each.parent, each.choice) for each in best])
        return Advance(self._frontier(tuple([weights[slot] for slot in kept]), states), kept, least, trail)

    def _try_choices(
        self, move: Move, held: tuple[Held, ...], weights: Sequence[int]
    ) -> Iterator[tuple[int, dict[int, Held], Choice]]:
        """For each choice that is possible: its cost, and the slots that it changes."""
        site, first_output = move.site, len(weights) - len(move.pins)
        partial_pins = [pin for pin in move.pins if pin and PARTIAL in pin]
        for choice in [site.replicated] if move.is_whole else site.choices(held, partial_pins):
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

    def _undominated(self, candidates: list[_Candidate], weights: Sequence[int]) -> list[_Candidate]:
        best: list[_Candidate] = []
        distinct: dict[tuple[Held, ...], _Candidate] = {}
        for each in sorted(candidates, key=attrgetter("cost")):
            distinct.setdefault(each.held, each)
        for each in list(distinct.values())[: self._width * _EXAMINED]:
            if not any(self._dominates(other, each, weights) for other in best):
                best.append(each)
                if len(best) == self._width:
                    break
        return best

    def _dominates(self, cheaper: _Candidate, dearer: _Candidate, weights: Sequence[int]) -> bool:
        slack: float = dearer.cost - cheaper.cost
        for key in zip(cheaper.held, dearer.held, weights):
            if key[0] != key[1]:
                if key not in self._gaps:
                    self._gaps[key] = self._gap(*key)
                slack -= self._gaps[key]
                if slack < 0:
                    return False
        return True

    def _gap(self, held: Held, wanted: Held, weight: int) -> float:
        """The cost of getting the copies that another state has."""
        total = 0
        for layout in wanted:
            route = best_route(held, layout, self._mesh.shape)
            if route is None:
                return float("inf")
            total += cost_of(route, weight)
            held = after_fetching(held, route)
        return total

    def _frontier(
        self, weights: tuple[int, ...], states: tuple[tuple[int, tuple[Held, ...]], ...]
    ) -> Frontier:
        return self._frontiers.setdefault((weights, states), Frontier(weights, states))
