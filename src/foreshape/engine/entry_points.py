"""Operators that installed packages add. Looking for them is slow, so it waits for one that has no rule."""

from __future__ import annotations

import threading
import warnings
from typing import TYPE_CHECKING, Final

from foreshape.registry import Operator, lookup

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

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
        for entry in _entry_points():
            try:
                entry.load()
            except Exception as error:  # one broken package must not stop every model
                warnings.warn(f"cannot load the operators in {entry.value}: {error}", stacklevel=1)


def _entry_points() -> list[EntryPoint]:
    """`importlib.metadata.entry_points` would parse the lists of all packages, which is most of its cost."""
    from importlib.metadata import distributions

    ours = [each for each in distributions() if GROUP in (each.read_text("entry_points.txt") or "")]
    return [entry for each in ours for entry in each.entry_points.select(group=GROUP)]


def lookup_installed(name: str, version: int) -> Operator | None:
    load_entry_points()
    return lookup(name, version)
