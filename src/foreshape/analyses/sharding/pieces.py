"""The piece of a tensor that each rank holds."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from foreshape.analyses.sharding.layouts import Layout, Mesh, Split, format_layout, is_whole
from foreshape.axes import exact_quotient
from foreshape.dims import Dim, Truth, ceil_divide, equal, maximum, minimum, simplify, substitute, symbols_of
from foreshape.types import Shape, Tensor, Type


class Factor(NamedTuple):
    size: Dim
    mesh_axes: tuple[int, ...]  # those that split it, the first outermost


def factors_of(size: Dim, axis: int, layout: Layout) -> list[Factor] | None:
    """A tensor's axis as a product whose factors are each split plainly; None if the blocks do not nest."""
    splitting: dict[Dim, tuple[int, ...]] = {1: ()}
    for mesh_axis, each in enumerate(layout):
        if isinstance(each, Split) and each.axis == axis:
            splitting[each.blocks] = (*splitting.get(each.blocks, ()), mesh_axis)
    if len(splitting) == 1:
        return [Factor(size, splitting[1])]
    if any(_magnitude(blocks) < 1 for blocks in splitting):
        return None
    starts = sorted(splitting, key=_magnitude)
    sizes = list(map(exact_quotient, [*starts[1:], size], starts))
    factors = [Factor(each, splitting[start]) for each, start in zip(sizes, starts) if each is not None]
    return factors if len(factors) == len(starts) else None


def _magnitude(size: Dim) -> int:
    """Of two products, the one that divides the other comes first."""
    return number_at(size, {}, 2)


def number_at(size: Dim, sizes: dict[str, int], otherwise: int) -> int:
    if isinstance(size, int):
        return size
    try:
        number = substitute(size, {each.name: sizes.get(each.name, otherwise) for each in symbols_of(size)})
    except ZeroDivisionError:
        return otherwise
    assert isinstance(number, int)
    return number


def divides_evenly(factors: Sequence[Factor] | None, mesh: Mesh) -> list[Truth]:
    if factors is None:
        return [False]
    return [equal(size % prod(mesh.shape[i] for i in mesh_axes), 0) for size, mesh_axes in factors]


def block_conditions(shape: Shape, layout: Layout, mesh: Mesh) -> list[Truth]:
    """An axis in blocks must divide evenly. Any other may not."""
    axes = {each.axis for each in layout if isinstance(each, Split) and each.blocks != 1}
    return [
        each for axis in sorted(axes) for each in divides_evenly(factors_of(shape[axis], axis, layout), mesh)
    ]


def piece_shape(shape: Shape, layout: Layout, mesh: Mesh, coordinates: Sequence[int]) -> Shape:
    sizes = list(shape)
    for each, count, index in zip(layout, mesh.shape, coordinates):
        if isinstance(each, Split):
            sizes[each.axis] = piece_length(sizes[each.axis], count, index, mesh.is_balanced)
    return tuple(sizes)


def piece_length(length: Dim, count: int, index: int, is_balanced: bool) -> Dim:
    """The first piece is never shorter than another."""
    if is_balanced or not index:
        return simplify((length + count - 1 - index) // count)
    chunk = simplify(ceil_divide(length, count))
    return chunk if simplify(length % count) == 0 else maximum(minimum(length - index * chunk, chunk), 0)


class Sharded(NamedTuple):
    """A tensor on a mesh."""

    type: Type  # of the whole
    layout: Layout
    mesh: Mesh

    @property
    def placements(self) -> str:
        return format_layout(self.layout)

    @property
    def is_sharded(self) -> bool:
        return not is_whole(self.layout)

    def piece(self, rank: int = 0) -> Type:
        """What one rank holds. No rank holds more than the first."""
        coordinates, whole = self.mesh.coordinates(rank), self.type
        if not isinstance(whole, Tensor) or whole.shape is None or not self.is_sharded:
            return whole
        return Tensor(whole.dtype, piece_shape(whole.shape, self.layout, self.mesh, coordinates))

    def __repr__(self) -> str:
        return f"{self.type} {self.placements}"
