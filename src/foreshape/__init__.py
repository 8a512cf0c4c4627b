"""Know every tensor before you run.

Names load on first use, so that importing this costs nothing and brings in neither onnx nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foreshape.api.infer import infer
    from foreshape.api.result import Result
    from foreshape.dims import at_least, equal, parse_dim, require, unknown
    from foreshape.errors import ForeshapeError, ModelError, ShapeError, UsageError
    from foreshape.registry import op
    from foreshape.types import Tensor, parse_type

_HOMES = {
    "api.infer": ["infer"],
    "api.result": ["Result"],
    "dims": ["at_least", "equal", "parse_dim", "require", "unknown"],
    "errors": ["ForeshapeError", "ModelError", "ShapeError", "UsageError"],
    "registry": ["op"],
    "types": ["Tensor", "parse_type"],
}

__all__ = [
    "ForeshapeError",
    "ModelError",
    "Result",
    "ShapeError",
    "Tensor",
    "UsageError",
    "at_least",
    "equal",
    "infer",
    "op",
    "parse_dim",
    "parse_type",
    "require",
    "unknown",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            found = globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
