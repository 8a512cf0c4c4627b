"""Tables by operator, written briefly."""

from collections.abc import Mapping
from typing import Final, TypeVar

_DOMAINS: Final = {
    "ms": "com.microsoft",
    "ml": "ai.onnx.ml",
    "nchwc": "com.microsoft.nchwc",
    "nhwc": "com.ms.internal.nhwc",
    "preview": "ai.onnx.preview",
    "training": "ai.onnx.preview.training",
}

_Value = TypeVar("_Value")


def table(rows: Mapping[str, _Value]) -> dict[str, _Value]:
    """A key holds names parted by spaces. `ms:` puts those that follow in com.microsoft, and so on."""
    found = {}
    for names, value in rows.items():
        prefix = ""
        for name in names.split():
            if name.endswith(":"):
                prefix = f"{_DOMAINS[name[:-1]]}::"
            else:
                found[prefix + name] = value
    return found
