"""TypeProto to our types, and back."""

from collections.abc import Callable, Container
from functools import lru_cache
from typing import Final

from onnx import TypeProto

from foreshape.dims import Dim, symbol
from foreshape.graph import BLANK
from foreshape.onnx.dtypes import CODE_OF, DTYPE_OF
from foreshape.types import ANYTHING, UNKNOWN_DTYPE, Map, Optional, Sequence, Tensor, Type

PLACEHOLDERS: Final = frozenset({"", "?", "-1", "None"})

Namer = Callable[[int | str], Dim]
"""Gives the size for an axis, or for the "length" of a sequence, that is declared without a name."""


def _blank(_: int | str) -> Dim:
    return symbol(BLANK)


def read_type(proto: TypeProto, name_for: Namer = _blank) -> Type:
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        dtype = DTYPE_OF.get(tensor.elem_type, UNKNOWN_DTYPE)
        if not tensor.HasField("shape"):
            return Tensor(dtype)
        shape: list[Dim] = []
        for axis, dim in enumerate(tensor.shape.dim):
            if (name := dim.dim_param) and name.strip() not in PLACEHOLDERS:
                shape.append(symbol(name))
            else:
                shape.append(
                    dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else name_for(axis)
                )
        return Tensor(dtype, shape)
    if kind == "sequence_type":
        return _read_sequence(proto.sequence_type.elem_type, name_for)
    if kind == "optional_type":
        return Optional(read_type(proto.optional_type.elem_type, name_for))
    if kind == "map_type":
        key = DTYPE_OF.get(proto.map_type.key_type, UNKNOWN_DTYPE)
        return Map(key, read_type(proto.map_type.value_type, name_for))
    return ANYTHING


def _read_sequence(proto: TypeProto, name_for: Namer) -> Sequence:
    """Nothing makes the items of a sequence agree on an axis, even a named one, unless it is a number."""
    item = read_type(proto)
    if not isinstance(item, Tensor):
        return Sequence(read_type(proto, name_for), name_for("length"))
    ragged = frozenset(axis for axis, size in enumerate(item.sizes()) if not isinstance(size, int))
    if ragged:
        item = Tensor(
            item.dtype, [name_for(axis) if axis in ragged else n for axis, n in enumerate(item.dims)]
        )
    return Sequence(item, name_for("length"), item.dtype, ragged)


def size_text(size: Dim, names: Container[str]) -> str:
    """A formula that would read as one of these input names goes in parentheses."""
    text = str(size)
    while text in names and not (not isinstance(size, int) and size.atom and size.atom.name == text):
        text = f"({text})"
    return text


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field."""
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


@lru_cache(4096)
def _dimension(size: int | str | None) -> bytes:
    if isinstance(size, str):
        return field(1, field(2, size.encode()))
    return field(1, b"" if size is None or size >= 1 << 63 else b"\x08" + _varint(size))


def encode_type(each: Type, names: Container[str] = (), ragged: Container[int] = ()) -> bytes:
    """A serialised TypeProto; empty where the dtype is unknown, since ONNX cannot say that."""
    if isinstance(each, Tensor):
        if not CODE_OF.get(each.dtype):
            return b""
        content = b"\x08" + _varint(CODE_OF[each.dtype])
        if each.shape is not None:
            sizes = [
                None if axis in ragged else size if isinstance(size, int) else size_text(size, names)
                for axis, size in enumerate(each.shape)
            ]
            content += field(2, b"".join(map(_dimension, sizes)))
        return field(1, content)
    if isinstance(each, Sequence):
        inner = encode_type(each.item or Tensor(each.dtype), names, each.ragged)
        return inner and field(4, field(1, inner))
    inner = encode_type(each.content, names)
    if isinstance(each, Optional):
        return inner and field(9, field(1, inner))
    return inner and field(5, b"\x08" + _varint(CODE_OF[each.key]) + field(2, inner))


def to_type_proto(each: Type, names: Container[str] = ()) -> TypeProto:
    return TypeProto.FromString(encode_type(each, names))
