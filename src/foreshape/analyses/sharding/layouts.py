"""How a tensor lies on a mesh: split, whole or partial on each mesh axis."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from foreshape.dims import Dim, parse_dim
from foreshape.errors import UsageError
from foreshape.types import Tensor, Type

MAX_MESH_AXES: Final = 4
MAX_RANKS: Final = 1 << 24


class Split(NamedTuple):
    """With `blocks`, the axis is that many equal blocks, each split, like heads merged with a batch."""

    axis: int
    blocks: Dim = 1

    def __repr__(self) -> str:
        return f"S({self.axis})" if self.blocks == 1 else f"S({self.axis}, {self.blocks})"


WHOLE: Final[Literal["B"]] = "B"
PARTIAL: Final[Literal["P"]] = "P"

Placement: TypeAlias = Split | Literal["B", "P"]
Layout: TypeAlias = tuple[Placement, ...]  # one for each mesh axis

_PLACEMENT: Final = re.compile(
    r"(?P<whole>B|R|Replicate\(\))|(?P<partial>P|P\(sum\)|Partial\((?:sum)?\))"
    r"|(?:S|Shard)\(\s*(?:dim=)?(?P<axis>-?\d{1,9})\s*(?:,(?P<blocks>.+))?\)",
    re.IGNORECASE,
)
_OUTER_COMMA: Final = re.compile(r",(?![^()]*\))")


class Mesh(NamedTuple):
    """Ranks count up along the last axis first, as in PyTorch's DeviceMesh."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    is_balanced: bool = False  # whether uneven pieces differ by one at most, or are DTensor's chunks

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def whole(self) -> Layout:
        return (WHOLE,) * len(self.shape)

    def coordinates(self, rank: int) -> tuple[int, ...]:
        if not isinstance(rank, int) or not 0 <= rank < self.size:
            raise UsageError(f"the mesh {self} has the ranks 0 to {self.size - 1}, and no rank {rank!r}")
        return tuple(rank // prod(self.shape[i + 1 :]) % count for i, count in enumerate(self.shape))

    def __repr__(self) -> str:
        return ",".join(f"{name}={count}" for name, count in zip(self.names, self.shape))


def make_mesh(axes: Mapping[str, int], uneven: str = "dtensor") -> Mesh:
    if not isinstance(axes, Mapping) or not axes:
        raise UsageError(
            f'a mesh gives the ranks on each of its axes, as in {{"dp": 2, "tp": 4}}; not {axes!r}'
        )
    if uneven not in ("dtensor", "balanced"):
        raise UsageError(f'uneven is "dtensor" or "balanced", not {uneven!r}')
    for name, count in axes.items():
        if type(name) is not str or type(count) is not int or count < 1:
            raise UsageError(f"the mesh axis {name!r} needs a whole number of ranks from 1 up, not {count!r}")
    mesh = Mesh(tuple(axes), tuple(axes.values()), uneven == "balanced")
    if len(axes) > MAX_MESH_AXES or mesh.size > MAX_RANKS:
        raise UsageError(f"the mesh {mesh} is past the limit of {MAX_MESH_AXES} axes and {MAX_RANKS:,} ranks")
    return mesh


def format_layout(layout: Layout) -> str:
    return ",".join(map(str, layout))


def parse_layout(given: Any, mesh: Mesh) -> Layout:
    """From "B,S(0)", from "tp:S(0)", or from a list of placements, which may be DTensor's."""
    is_list = isinstance(given, Sequence) and not isinstance(given, str | Split)
    text = ",".join(map(str, given)) if is_list else str(given)
    items = [
        item.rpartition(":") for item in _OUTER_COMMA.split(text.strip().removeprefix("[").removesuffix("]"))
    ]
    names = [name.strip() for name, _, _ in items]
    placements = [_placement(each.strip(), text) for _, _, each in items]
    if not any(names) and len(items) == len(mesh.names):
        names = list(mesh.names)
    if len(set(names)) < len(names) or not set(names) <= set(mesh.names):
        example = ",".join(["B"] * (len(mesh.names) - 1) + ["S(0)"])
        raise UsageError(
            f'"{text}" does not fit the mesh {mesh}; give a placement for each axis, as in "{example}", '
            f'or name the axis, as in "{mesh.names[-1]}:S(0)"'
        )
    named = dict(zip(names, placements))
    return tuple(
        [named.get(name, WHOLE) if count > 1 else WHOLE for name, count in zip(mesh.names, mesh.shape)]
    )


def _placement(text: str, whole_text: str) -> Placement:
    found = _PLACEMENT.fullmatch(text)
    if found is None:
        raise UsageError(f'cannot read the split "{whole_text}"; a placement is S(axis), B or P')
    if found["axis"] is None:
        return WHOLE if found["whole"] else PARTIAL
    return Split(int(found["axis"]), parse_dim(found["blocks"].strip()) if found["blocks"] else 1)


def fitted(layout: Layout, each: Type | None, name: str) -> Layout:
    """With negative axes counted from the end. Raises if the tensor cannot lie so."""
    if is_whole(layout):
        return layout
    if not isinstance(each, Tensor) or each.shape is None:
        raise UsageError(f"{name} is {each}, and only a tensor of known rank can be sharded")
    if PARTIAL in layout and each.dtype in ("bool", "string"):
        raise UsageError(f"{name} is {each}, which cannot be a partial sum")
    rank = len(each.shape)
    for split in splits_of(layout):
        if not -rank <= split.axis < rank:
            raise UsageError(f"{name} is {each}, which has no axis {split.axis} to split")
    return tuple(
        [Split(p.axis % rank, p.blocks) if isinstance(p, Split) and p.axis < 0 else p for p in layout]
    )


def is_whole(layout: Layout) -> bool:
    return layout.count(WHOLE) == len(layout)


def axes_in_use(layouts: Iterable[Layout]) -> list[int]:
    """A mesh axis on which nothing is said to be split stays idle."""
    return [axis for axis, placements in enumerate(zip(*layouts)) if not is_whole(placements)]


def splits_of(layout: Iterable[Placement]) -> list[Split]:
    return [each for each in layout if isinstance(each, Split)]


def with_placement(layout: Layout, mesh_axis: int, placement: Placement) -> Layout:
    return (*layout[:mesh_axis], placement, *layout[mesh_axis + 1 :])
