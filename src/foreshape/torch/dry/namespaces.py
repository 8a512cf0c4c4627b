"""Swap an attribute of a class or a module, where `setattr` is too slow or cannot."""

import gc
from typing import Any, Final

ABSENT: Final = object()


def write_attribute(owner: Any, name: str, value: Any) -> Any:
    """Returns what was there, which may be ABSENT. A special method may only replace one written in Python.

    On a class, `setattr` takes `__class__` for the metaclass, and for a special method it visits every
    subclass: a millisecond, for `nn.Module`.
    """
    namespace = gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)
    former = namespace.get(name, ABSENT)
    if value is ABSENT:
        del namespace[name]
    else:
        namespace[name] = value
    owner.__doc__ = owner.__doc__  # any assignment makes Python forget what it has looked up in a class
    return former
