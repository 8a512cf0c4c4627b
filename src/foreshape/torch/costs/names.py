"""An operator's family: its name, less the namespace, the overload and the marks of its variants."""

from collections.abc import Mapping
from typing import TypeVar

_Value = TypeVar("_Value")


def family_of(name: str) -> str:
    """`add` for aten::add.Tensor, aten::add_.Tensor and aten::_foreach_add_.List. Empty outside ATen."""
    space, _, rest = name.partition("::")
    stem = rest.partition(".")[0].removeprefix("_foreach_")
    if space != "aten":
        return ""
    return stem.replace("__i", "__") if stem.endswith("__") else stem.removesuffix("_")


def table(rows: Mapping[str, _Value]) -> dict[str, _Value]:
    """A key holds families parted by spaces. `{n}` stands for each of 1, 2 and 3."""
    return {name.format(n=n): value for names, value in rows.items() for name in names.split() for n in "123"}
