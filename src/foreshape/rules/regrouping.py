"""The axis map of a reshape: the factors that two shapes share."""

from collections.abc import Callable, Iterable
from math import gcd

from foreshape.axes import AxisMap, Term, exact_quotient
from foreshape.dims import Dim
from foreshape.types import Shape


class _Side:
    """One shape, as its factors are struck off."""

    def __init__(self, shape: Shape) -> None:
        self.left = {axis: size for axis, size in enumerate(shape) if size != 1}
        self._labels: list[list[int]] = [[] for _ in shape]
        self._outer = [0] * len(shape)  # how many of each axis's labels came off its outer end

    def strike(self, axis: int, factor: Dim, label: int, is_outer: bool) -> None:
        self._labels[axis].insert(self._outer[axis], label)
        self._outer[axis] += is_outer
        rest = exact_quotient(self.left.pop(axis), factor)
        if rest is not None and rest != 1:
            self.left[axis] = rest

    @property
    def term(self) -> Term:
        return tuple([labels[0] if len(labels) == 1 else tuple(labels) for labels in self._labels])


def regrouped(source: Shape, target: Shape) -> AxisMap:
    """Shared factors come off both ends. What is left between them is mixed, and cannot be split."""
    sides = before, after = _Side(source), _Side(target)
    sizes: list[Dim] = []
    ends: list[Callable[[Iterable[int]], int]] = [min, max]
    for end in ends:
        while before.left and after.left:
            common = _common_factor(before.left[end(before.left)], after.left[end(after.left)])
            if common == 1:
                break
            for side in sides:
                side.strike(end(side.left), common, len(sizes), is_outer=end is min)
            sizes.append(common)
    shared = len(sizes)
    for side in sides:
        for axis, size in list(side.left.items()):
            side.strike(axis, size, len(sizes), is_outer=True)
            sizes.append(size)
    whole = frozenset(range(shared, len(sizes)))
    return AxisMap((before.term,), (after.term,), whole=whole, factors=tuple(enumerate(sizes)))


def _common_factor(first: Dim, second: Dim) -> Dim:
    if isinstance(first, int) and isinstance(second, int):
        return gcd(first, second)
    if exact_quotient(first, second) is not None:
        return second
    return 1 if exact_quotient(second, first) is None else first
