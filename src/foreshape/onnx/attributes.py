"""Attributes as rules take them: numbers, text, tuples of those, and types."""

from collections.abc import Callable
from math import prod
from operator import attrgetter, methodcaller
from typing import Any, Final

from onnx import AttributeProto, TensorProto

from foreshape.onnx.constants import header_of_sparse, load_array, small_value
from foreshape.onnx.type_protos import read_type
from foreshape.types import MAX_CARRIED, Tensor

_text: Final = methodcaller("decode", "utf-8", "replace")


def _tensor(proto: TensorProto) -> Tensor:
    found = small_value(proto)
    array = load_array(proto, None) if found.value is None and prod(proto.dims) <= MAX_CARRIED else None
    return found if array is None else Tensor.from_array(array)


_DECODERS: Final[dict[int, Callable[[AttributeProto], Any]]] = {
    AttributeProto.INT: attrgetter("i"),
    AttributeProto.INTS: lambda a: tuple(a.ints[:]),
    AttributeProto.FLOAT: attrgetter("f"),
    AttributeProto.FLOATS: lambda a: tuple(a.floats[:]),
    AttributeProto.STRING: lambda a: _text(a.s),
    AttributeProto.STRINGS: lambda a: tuple(map(_text, a.strings[:])),
    AttributeProto.TENSOR: lambda a: _tensor(a.t),
    AttributeProto.TENSORS: lambda a: tuple(map(_tensor, a.tensors)),
    AttributeProto.SPARSE_TENSOR: lambda a: _tensor(header_of_sparse(a.sparse_tensor)),
    AttributeProto.TYPE_PROTO: lambda a: read_type(a.tp),
    AttributeProto.TYPE_PROTOS: lambda a: tuple(map(read_type, a.type_protos)),
}


def decode_attribute(attribute: AttributeProto) -> Any:
    """None for a graph, which the reader handles."""
    decoder = _DECODERS.get(attribute.type)
    return None if decoder is None else decoder(attribute)
