"""What a plan is chosen for: the mesh, the sizes to compare at, and what it may require of the sizes."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Final, NamedTuple

from foreshape.analyses.sharding.layouts import Layout, Mesh, splits_of
from foreshape.analyses.sharding.pieces import divides_evenly, factors_of, number_at
from foreshape.dims import Comparison, Facts, Truth, current, decide, substitute_in
from foreshape.types import BITS, Tensor, Type

UNSTATED: Final = 2  # what a size counts as where none is stated: small, so that weights stay where they are


class Setting(NamedTuple):
    mesh: Mesh
    at: dict[str, int]
    granted: Facts | None = None  # what holds if the splits that the user asked for are even

    def granting(self, asked: Iterable[tuple[Type | None, Layout]]) -> Setting:
        truths = [
            truth
            for each, layout in asked
            if isinstance(each, Tensor) and each.is_symbolic
            for split in splits_of(layout)
            for truth in divides_evenly(factors_of(each.dims[split.axis], split.axis, layout), self.mesh)
        ]
        if not truths:
            return self
        facts = current().facts.copy()
        for truth in dict.fromkeys(truths):
            if facts.decide(truth) is None:
                facts.learn(truth)
        return self._replace(granted=facts)

    def weight(self, each: Type | None) -> int:
        """The bits of a tensor, as far as they matter for choosing."""
        if not isinstance(each, Tensor) or each.shape is None:
            return 1
        sizes = [max(number_at(size, self.at, UNSTATED), size != 0) for size in each.shape]
        return prod(sizes) * BITS.get(each.dtype, 32)

    def open_conditions(self, truths: Iterable[Truth]) -> tuple[Comparison, ...] | None:
        """Those that are undecided; None if one is not to be had.

        A plan may rest only on what holds at the stated sizes, or is granted: one for tensor parallelism
        must not refuse an odd batch to save a few bytes.
        """
        undecided: dict[Comparison, None] = {}
        for truth in truths:
            answer = decide(truth)
            if answer is None and isinstance(truth, Comparison):
                undecided[truth] = None
                stated = substitute_in(truth, self.at)
                answer = (
                    stated if isinstance(stated, bool) else bool(self.granted and self.granted.proves(truth))
                )
            if not answer:
                return None
        return tuple(undecided)
