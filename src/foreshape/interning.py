"""One object for each distinct value, so that equality and hashing are by identity."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class _Entry(weakref.ref[T]):
    __slots__ = ("key",)
    key: Hashable


def _absent() -> None:
    return None


class InternTable(Generic[T]):
    """A weak, thread-safe table. It is WeakValueDictionary less the iteration guards, at half the cost."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Callable[[], T | None]] = {}
        self._lock = threading.RLock()  # re-entrant: the collector may call `_forget` inside `add`
        self._on_death = self._forget

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> T | None:
        return self._entries.get(key, _absent)()

    def add(self, key: Hashable, candidate: T) -> T:
        """Return the one object for `key`: the candidate, unless another thread came first."""
        entry = _Entry(candidate, self._on_death)
        entry.key = key
        if self._entries.setdefault(key, entry) is entry:
            return candidate
        with self._lock:  # the entry in the way may be dead
            winner = self._entries.setdefault(key, entry)()
            if winner is None:
                self._entries[key] = entry
                return candidate
            return winner

    def _forget(self, entry: _Entry[T]) -> None:
        with self._lock:
            if self._entries.get(entry.key) is entry:
                del self._entries[entry.key]
