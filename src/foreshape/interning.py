"""One object for each distinct value, so that equality and hashing are by identity."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Final, TypeVar

T = TypeVar("T")


class _Entry(weakref.ref[T]):
    __slots__ = ("key",)
    key: Hashable


ABSENT: Final[Any] = type(None)  # called, it gives None, as a dead reference does


class InternTable(dict[Hashable, Callable[[], T | None]]):
    """A weak, thread-safe table, at a third of the cost of WeakValueDictionary.

    It holds references, so `table.get(key, ABSENT)()` is the object or None, with no call into Python.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # re-entrant: the collector may call `_forget` inside `add`
        self._on_death = self._forget

    def add(self, key: Hashable, candidate: T) -> T:
        """Return the one object for `key`: the candidate, unless another thread came first."""
        entry = _Entry(candidate, self._on_death)
        entry.key = key
        if self.setdefault(key, entry) is entry:
            return candidate
        with self._lock:  # the entry in the way may be dead
            winner = self.setdefault(key, entry)()
            if winner is None:
                self[key] = entry
                return candidate
            return winner

    def _forget(self, entry: _Entry[T]) -> None:
        with self._lock:
            if self.get(entry.key) is entry:
                del self[entry.key]
