"""Read a tensor type such as `float32[batch, 3, 2*h + 1]`."""

import re
from typing import Final

from foreshape.dims import Dim, parse_dim
from foreshape.errors import ShapeError, UsageError
from foreshape.types.tensor import Tensor

_TYPE: Final = re.compile(r"\s*([\w.?]+)\s*\[(.*)\]\s*", re.DOTALL)
_TOKENS: Final = re.compile(r"`[^`]*`|.", re.DOTALL)
_ALIASES: Final = {
    "float": "float32", "fp32": "float32", "double": "float64", "half": "float16", "fp16": "float16",
    "bf16": "bfloat16", "long": "int64",
}  # fmt: skip


def parse_type(text: str) -> Tensor:
    """`[]` is a scalar, and `[...]` has an unknown rank."""
    match = _TYPE.fullmatch(text)
    if match is None:
        raise UsageError(f"cannot read {text!r} as a type; one looks like float32[batch, 3, 224, 224]")
    name = match[1].lower().removeprefix("torch.")
    dtype, inside = _ALIASES.get(name, name), match[2].strip()
    try:
        return Tensor(dtype, None if inside == "..." else _sizes(inside))
    except ShapeError:
        raise UsageError(
            f"{text!r} has a negative size; give a size that varies a name, such as batch"
        ) from None


def _sizes(text: str) -> list[Dim]:
    pieces, depth = [""], 0
    for token in _TOKENS.findall(text):
        depth += (token == "(") - (token == ")")
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    if not pieces[-1].strip():
        pieces.pop()
    return [parse_dim(piece) for piece in pieces]
