"""The PyTorch dialect. Names load on first use, so that importing this does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foreshape.torch.dry.errors import DryRunError, UnknownValue
    from foreshape.torch.dry.session import DryRun, dry_run

_HOMES = {"dry.errors": ["DryRunError", "UnknownValue"], "dry.session": ["DryRun", "dry_run"]}

__all__ = ["DryRun", "DryRunError", "UnknownValue", "dry_run"]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            found = globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
