"""Keep Python's cycle collector out of work that makes many objects and few cycles."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def without_collecting(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """The collector would scan a growing graph again and again: half the time, at 100,000 nodes."""

    @wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not gc.isenabled():
            return function(*args, **kwargs)
        gc.disable()
        try:
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return run
