"""Read constants: the type always, the elements only where they are few or asked for."""

import struct
from math import prod
from pathlib import Path
from typing import Any, Final

from onnx import AttributeProto, TensorProto, helper, numpy_helper

from foreshape.errors import ModelError
from foreshape.onnx.dtypes import DTYPE_OF
from foreshape.onnx.weights import with_elements
from foreshape.types import MAX_CARRIED, UNKNOWN_DTYPE, Tensor

# The dtypes of shape arithmetic, which are read at once: how `struct` unpacks each, and its typed field.
_INDEX_LAYOUTS: Final = {
    "int64": ("q", "int64_data"),
    "int32": ("i", "int32_data"),
    "bool": ("?", "int32_data"),
}
_LIST_ATTRIBUTES: Final = {
    "value_int": TensorProto.INT64,
    "value_ints": TensorProto.INT64,
    "value_float": TensorProto.FLOAT,
    "value_floats": TensorProto.FLOAT,
    "value_string": TensorProto.STRING,
    "value_strings": TensorProto.STRING,
}


class ConstantReader:
    """Remembers what it has read, since a model repeats the same few constants."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, ...], Tensor] = {}

    def type_of(self, proto: TensorProto) -> Tensor:
        dtype, shape = DTYPE_OF.get(proto.data_type, UNKNOWN_DTYPE), proto.dims[:]
        data = None
        if dtype in _INDEX_LAYOUTS and prod(shape) <= MAX_CARRIED:
            data = proto.raw_data or tuple(getattr(proto, _INDEX_LAYOUTS[dtype][1]))
        key = (dtype, data, *shape)
        found = self._seen.get(key)
        if found is None:
            found = self._seen[key] = Tensor(dtype, shape, _elements(dtype, prod(shape), data))
        return found


def _elements(dtype: str, count: int, data: bytes | tuple[int, ...] | None) -> tuple[int, ...] | None:
    if isinstance(data, bytes):
        layout = f"<{count}{_INDEX_LAYOUTS[dtype][0]}"
        data = struct.unpack(layout, data) if count >= 0 and struct.calcsize(layout) == len(data) else None
    if data is None or len(data) != count:
        return None
    return tuple([int(bool(flag)) for flag in data]) if dtype == "bool" else data


def held_by(attribute: AttributeProto) -> TensorProto:
    """The tensor that a Constant node's one attribute holds. Of a sparse one, only the type."""
    name = attribute.name
    if name == "value":
        return attribute.t
    if name == "sparse_value":
        return header_of_sparse(attribute.sparse_tensor)
    if name not in _LIST_ATTRIBUTES:
        raise ModelError(f"a Constant has no attribute {name!r}")
    kind = name.removeprefix("value_").upper()
    if attribute.ref_attr_name or attribute.type != getattr(AttributeProto, kind):
        raise ModelError(f"the attribute {name!r} of a Constant must be of type {kind}")
    value = helper.get_attribute_value(attribute)
    is_list = isinstance(value, list)
    return helper.make_tensor(
        "", _LIST_ATTRIBUTES[name], [len(value)] if is_list else [], value if is_list else [value]
    )


def header_of_sparse(sparse: Any) -> TensorProto:
    return TensorProto(name=sparse.values.name, data_type=sparse.values.data_type, dims=sparse.dims)


def load_array(proto: TensorProto, folder: Path | None) -> Any:
    """The elements as a numpy array, or None if they are not at hand. onnx keeps external reads inside the folder."""
    try:
        proto = with_elements(proto)
        if proto.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(proto)
        if folder is None:
            return None
        scratch = TensorProto()
        scratch.CopyFrom(proto)  # loading would embed the data in the user's model
        return numpy_helper.to_array(scratch, str(folder))
    except Exception:  # a missing file or a short buffer: onnx raises many kinds
        return None
