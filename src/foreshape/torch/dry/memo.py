"""Answers by key. Those that hold a symbol rest on the facts of one run; the others serve every run."""

from collections.abc import Iterable
from typing import Any, Final, Generic, TypeVar

from foreshape.engine.caching import Cache
from foreshape.graph import Call
from foreshape.torch.dry.symbols import SYMBOLIC
from foreshape.types import Tensor

_Answer = TypeVar("_Answer")

Key = tuple[Any, ...]

_SHARED: Final[Cache[list[Any]]] = Cache("dry run", lambda key: [])  # a box, which the answer is put in


class Memo(dict[Key, _Answer], Generic[_Answer]):
    """Within a run facts only grow, so a hit has nothing to replay."""

    def __init__(self, level: str) -> None:
        self._level = level

    def recall(self, key: Key) -> _Answer | None:
        """What an earlier run found."""
        for answer in _SHARED.lookup((self._level, key)):
            self[key] = answer
            return answer  # type: ignore[no-any-return]
        return None

    def keep(self, key: Key, answer: _Answer, calls: Iterable[Call]) -> None:
        self[key] = answer
        is_symbolic = any(part.is_symbolic if type(part) is Tensor else part in SYMBOLIC for part in key)
        if not is_symbolic and all(
            call.name.startswith("aten::") for call in calls
        ):  # others can be redefined
            _SHARED.lookup((self._level, key))[:] = [answer]
