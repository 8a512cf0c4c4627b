"""Which storage each tensor uses, when that is alive, and so the memory along a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from foreshape.analyses.cost.envelope import contenders
from foreshape.analyses.schedule import UNCOUNTED, Schedule, bytes_of, total
from foreshape.analyses.schedule.amounts import counted_part, is_counted
from foreshape.dims import Dim, Expr
from foreshape.dims.expr import MAX, Terms, from_terms, terms_of
from foreshape.dims.forms import extreme


class Moment(NamedTuple):
    position: int  # in the schedule, of the node that is running
    bytes: Dim


class Peak(NamedTuple):
    moments: list[Moment]  # those at which memory is highest for some sizes, in the order of the run
    is_counted: bool  # False if the size of some tensor is unknown, and is left out of the moments

    @property
    def bytes(self) -> Dim:
        """What the moments share stands outside the `max`."""
        each = [terms_of(moment.bytes) for moment in self.moments]
        common = from_terms({m: max(min(terms.get(m, 0) for terms in each), 0) for m in each[0]})
        highest = common + extreme(MAX, [moment.bytes - common for moment in self.moments])
        return highest if self.is_counted else highest + UNCOUNTED


class Liveness:
    """A storage goes by the name of the tensor that first holds it.

    Weights and inputs are alive throughout, since the caller holds them, and outputs to the end. Any other
    storage lives from the node that makes it to the last that uses it or a view of it. A dry run has seen
    when Python lets go of each, and that stands instead.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        graph, end = schedule.inference.graph, len(schedule.nodes)
        self.storages: Mapping[str, str] = graph.memory.storages if graph.memory else self._find_views()
        storages = self.storages
        held = [name for name in (*schedule.constants, *graph.inputs) if name not in storages]
        self.births = dict.fromkeys(held, 0)  # the first position at which each storage is alive
        for position, node in enumerate(schedule.nodes):
            for name in node.outputs:
                if name and name not in storages:
                    self.births.setdefault(name, position)
        self.deaths = dict.fromkeys(self.births, end + 1)  # the first position at which it no longer is
        if graph.memory:
            self.deaths.update(item for item in graph.memory.releases.items() if item[0] in self.births)
        else:
            self._end_after_last_uses({*held, *[storages.get(name, name) for name in graph.outputs]})

    def _find_views(self) -> dict[str, str]:
        storages: dict[str, str] = {}
        for node, step in zip(self.schedule.nodes, self.schedule.steps):
            for output, source in step.aliases.items():
                if node.outputs[output]:
                    storages[node.outputs[output]] = storages.get(node.inputs[source], node.inputs[source])
        return storages

    def _end_after_last_uses(self, kept: set[str]) -> None:
        last, storage_of = dict(self.births), self.storages.get
        for position, node in enumerate(self.schedule.nodes):
            for name in node.inputs:
                last[storage_of(name, name)] = position
        self.deaths.update({name: last[name] + 1 for name in self.births if name not in kept})

    @cached_property
    def sizes(self) -> dict[str, Dim]:
        """The bytes of each storage."""
        types = self.schedule.types
        return self.measure(lambda name: bytes_of(types[name]))

    def measure(self, bytes_of_tensor: Callable[[str], Dim]) -> dict[str, Dim]:
        sizes = {name: bytes_of_tensor(name) for name in self.births}
        with self.schedule.scratch():
            for node, repeat in self.schedule.repeats.items():
                sizes.update({name: repeat.most(sizes[name]) for name in node.outputs if name in sizes})
        return sizes

    def peak(self, sizes: Mapping[str, Dim] | None = None) -> Peak:
        """`sizes` are the bytes of each storage, if not the whole tensor's: see `measure`."""
        sizes = self.sizes if sizes is None else sizes
        counted = {size: counted_part(size) for size in set(sizes.values())}
        # Memory is highest just before a release that follows an allocation.
        changes: dict[int, list[tuple[int, Dim]]] = {}
        for name, birth in self.births.items():
            size = counted[sizes[name]]
            changes.setdefault(2 * birth, []).append((1, size))
            changes.setdefault(2 * max(self.deaths[name], birth + 1) - 1, []).append((-1, size))
        live: Terms = {(): 0}
        highs: dict[int, Terms] = {0: {}}
        rose_at = None
        for time in sorted(changes):
            if time % 2 and rose_at is not None:
                highs[rose_at] = live.copy()
            rose_at = None if time % 2 else time // 2
            for sign, size in changes[time]:
                live[()] += sign * (size.constant if isinstance(size, Expr) else size)
                for monomial, factor in size.terms.items() if isinstance(size, Expr) else ():
                    live[monomial] = live.get(monomial, 0) + sign * factor
        positions = list(highs)
        with self.schedule.scratch():
            kept = [positions[i] for i in contenders(list(highs.values()))]
        moments = [Moment(position, from_terms(highs[position])) for position in kept]
        return Peak(moments, all(map(is_counted, counted)))

    def alive_at(self, position: int) -> list[str]:
        deaths = self.deaths
        return [
            name for name, birth in self.births.items() if birth <= position < max(deaths[name], birth + 1)
        ]

    def bytes_in(self, storages: list[str]) -> Dim:
        return total(map(self.sizes.__getitem__, storages))
