"""Operators that move the pixels of an image: into channels and back, out of patches, or onto a grid."""

from collections.abc import Sequence

from foreshape.dims import Dim, at_least, equal, product, require
from foreshape.errors import ShapeError
from foreshape.rules.matching import matched, quotient
from foreshape.rules.window import Window
from foreshape.types import Shape, Tensor


def depth_to_space(shape: Shape, block: int) -> Shape:
    """Of [..., channels, height, width]."""
    *batch, channels, height, width = shape
    if block < 1:
        raise ShapeError(f"a block's size must be positive, not {block}")
    channels = quotient(channels, block**2, "the block's area must divide the channels")
    return (*batch, channels, height * block, width * block)


def space_to_depth(shape: Shape, block: int) -> Shape:
    *batch, channels, height, width = shape
    space = [quotient(size, block, "the block must divide height and width") for size in (height, width)]
    return (*batch, channels * block**2, *space)


def patch_count(space: Sequence[Dim], windows: Sequence[Window]) -> Dim:
    return product([window.count(size) for size, window in zip(space, windows)])


def from_patches(shape: Shape, space: Sequence[Dim], windows: Sequence[Window]) -> Shape:
    """[..., channels * patch area, patches] to [..., channels, *space]."""
    *batch, rows, columns = shape
    patches, area = patch_count(space, windows), product([window.kernel for window in windows])
    require(equal(columns, patches), "there must be one column for each block", columns, patches)
    require(at_least(area, 1), "a block is empty")
    return (*batch, quotient(rows, area, "a block's size must divide the rows"), *space)


def on_grid(shape: Shape, grid: Tensor) -> Shape:
    """An image sampled at the points of a grid, whose last axis holds their coordinates."""
    points = grid.of_rank(len(shape), "the grid")[1:-1]
    batch, *space, _ = matched(grid, (shape[0], *points, len(shape) - 2), "the grid")
    return (batch, shape[1], *space)
