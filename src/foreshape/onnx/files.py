"""Load a model file, at a cost that does not grow with its weights."""

import os
import re
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Final

from google.protobuf.message import DecodeError
from onnx import ModelProto

from foreshape.errors import UsageError
from foreshape.onnx.names import names_are_text
from foreshape.onnx.text import ONNX_TEXT, opens_as_onnx_text, parse_text, text_format_of
from foreshape.onnx.weights import SlicedFile, read_without_weights
from foreshape.onnx.wire import Source, Truncated, fields

READ_WHOLE: Final = 4 << 20  # bytes; up to here, one parse is quicker than stepping over the weights
MAX_TEXT_FILE: Final = 128 << 20
_MAX_MODEL_FIELDS: Final = 200_000  # functions, mostly
_HEAD: Final = 4096
_GRAPH: Final = 7
_IR_VERSION_TAG: Final = b"\x08"

_NOT_ONNX: Final = "it is not an ONNX model"
_OTHER_FILES: Final = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the model; fetch that with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive or a PyTorch checkpoint, not an ONNX model",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\xfd7zXZ": "it is compressed with xz; unpack it first",
    b"GGUF": "it is a GGUF file, not an ONNX model",
    b"<!DOCTYPE": "it is a web page, not an ONNX model; download the raw file",
    b"<!doctype": "it is a web page, not an ONNX model; download the raw file",
}


def load_model(path: str | os.PathLike[str]) -> ModelProto:
    """The model, without its external data, and with the weights of a large file left in it.

    `weights.py` tells how to get at those, and `saving.save_model` writes such a model out again.
    """
    try:
        with open(path, "rb") as file:
            return _read(file, Path(path))
    except OSError as error:
        is_factory = re.fullmatch(r"[^:]{2,}:[\w.]+", os.fspath(path))
        hint = "; this takes an ONNX file, and no PyTorch factory" if is_factory else ""
        raise UsageError(f"cannot read {os.fspath(path)}: {error.strerror}{hint}") from None
    except UsageError as error:
        raise UsageError(f"cannot read {os.fspath(path)}: {error}") from None


def _read(file: BinaryIO, path: Path) -> ModelProto:
    head = file.read(_HEAD)
    if not head:
        raise UsageError("it is empty")
    if path.suffix == ".py":
        raise UsageError(f"it is Python code; name what builds the model in it, as in {path.name}:build")
    for opening, cause in _OTHER_FILES.items():
        if head.startswith(opening):
            raise UsageError(cause)
    text_format = ONNX_TEXT if opens_as_onnx_text(head) else text_format_of(path)
    if text_format and not head.startswith(_IR_VERSION_TAG):
        return _with_graph(parse_text(_rest(file, head, MAX_TEXT_FILE, "as text"), text_format))
    size = os.fstat(file.fileno()).st_size
    if size <= READ_WHOLE:
        return parse_model(_rest(file, head, READ_WHOLE, "from a pipe"))
    _check_outline(SlicedFile(file), size)
    try:
        return parse_model(read_without_weights(file, path, size))
    except DecodeError as error:
        raise _damaged(error) from None


def _rest(file: BinaryIO, head: bytes, limit: int, how: str) -> bytes:
    data = head + file.read(limit)
    if len(data) > limit:
        raise UsageError(f"a model that is read {how} may have {limit >> 20} MB; give it as an .onnx file")
    return data


def parse_model(data: bytes) -> ModelProto:
    try:
        model = _with_graph(ModelProto.FromString(data))
    except DecodeError as error:
        _check_outline(data, len(data))
        raise _damaged(error) from None
    if not names_are_text(data):
        raise UsageError("a name in it is not UTF-8, as ONNX requires")
    return model


def _with_graph(model: ModelProto) -> ModelProto:
    if not model.HasField("graph"):
        raise UsageError(f"{_NOT_ONNX}, or is cut short: it has no graph")
    return model


def _check_outline(source: Source, size: int) -> None:
    """Tell a model that is cut short from a file of another kind, by the outermost fields alone."""
    try:
        numbers = [number for number, *_ in islice(fields(source, 0, size), _MAX_MODEL_FIELDS)]
    except DecodeError as error:
        if isinstance(error, Truncated) and source[0:1] == _IR_VERSION_TAG:
            raise UsageError(f"it is cut short, as by a download that stopped: {error}") from None
        raise UsageError(_NOT_ONNX) from None
    if _GRAPH not in numbers or len(numbers) == _MAX_MODEL_FIELDS:
        raise UsageError(_NOT_ONNX)


def _damaged(error: Exception) -> UsageError:
    if "MaxDepth" in str(error):
        return UsageError("its subgraphs or types nest deeper than protobuf's limit")
    return UsageError("it is damaged, or is not an ONNX model")
