"""Operators that installed packages add. Looking for them is slow, so it waits for one that has no rule."""

import threading
import warnings
from typing import Final

from foreshape.registry import Operator, lookup

GROUP: Final = "foreshape.operators"

_LOCK: Final = threading.RLock()  # re-entrant: a package may use foreshape as it loads
_is_loaded = False


def load_entry_points() -> None:
    """Import every package's module, once. No model has a say in which."""
    global _is_loaded
    with _LOCK:
        if _is_loaded:
            return
        _is_loaded = True
        from importlib.metadata import entry_points

        for entry in entry_points(group=GROUP):
            try:
                entry.load()
            except Exception as error:  # one broken package must not stop every model
                warnings.warn(f"cannot load the operators in {entry.value}: {error}", stacklevel=1)


def lookup_installed(name: str, version: int) -> Operator | None:
    load_entry_points()
    return lookup(name, version)
