"""ONNX's element types against ours."""

from typing import Final

from onnx import TensorProto

from foreshape.errors import ShapeError
from foreshape.types import DTYPES, UNKNOWN_DTYPE

_RENAMED: Final = {
    "float": "float32",
    "double": "float64",
    "float8e8m0": "float8_e8m0fnu",
    "float4e2m1": "float4_e2m1fn",
    "float6e2m3": "float6_e2m3fn",
    "float6e3m2": "float6_e3m2fn",
}


def _ours(name: str) -> str:
    ours = _RENAMED.get(name) or name.replace("float8e", "float8_e")
    return ours if ours in DTYPES else UNKNOWN_DTYPE


DTYPE_OF: Final[dict[int, str]] = {code: _ours(name.lower()) for name, code in TensorProto.DataType.items()}
CODE_OF: Final[dict[str, int]] = {dtype: code for code, dtype in reversed(DTYPE_OF.items())}
SCHEMA_NAME_OF: Final = {
    dtype: f"tensor({TensorProto.DataType.Name(code).lower()})" for dtype, code in CODE_OF.items()
}


def dtype_of(code: int) -> str:
    """The dtype that an attribute names."""
    if not code or code not in DTYPE_OF:
        raise ShapeError(f"{code} is not the number of an element type")
    return DTYPE_OF[code]
