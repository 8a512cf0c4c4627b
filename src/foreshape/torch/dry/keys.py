"""The arguments of a call, as the key of a memo and as the rules take them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import torch

from foreshape.torch.dry.devices import claimed
from foreshape.torch.dry.symbols import SYMBOLIC, from_torch
from foreshape.torch.dry.tensors import DryTensor
from foreshape.types import Tensor

_AS_THEY_ARE: Final = frozenset(
    {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_TAGGED: Final = frozenset({bool, float, complex})  # 1, True and 1.0 are equal, and give different dtypes
_SEQUENCES: Final = frozenset({list, tuple, torch.Size})

UNIQUE: Final = object()  # a key that holds this is never looked up


def extend_key(
    key: list[Any],
    tensors: list[Any],
    arguments: Iterable[Any],
    types: Sequence[Tensor],
    twin: Callable[[Any], Any],
) -> None:
    """Add the arguments to `key`, flat, and the dry tensors among them to `tensors`."""
    for each in arguments:
        kind = type(each)
        if kind in _AS_THEY_ARE:
            key.append(each)
        elif kind is DryTensor and each._memory.tape.types is types:
            key.append(types[each._index])
            tensors.append(each)
        elif kind in _SEQUENCES:
            key += kind, len(each)
            extend_key(key, tensors, each, types, twin)
        elif kind in _TAGGED:
            key += kind, each
        elif kind in SYMBOLIC:
            key += kind, each.node.value
        elif kind is slice:
            key.append(kind)
            extend_key(key, tensors, (each.start, each.stop, each.step), types, twin)
        elif isinstance(each, torch.Tensor) and type(each := twin(each)) is DryTensor:
            key.append(types[each._index])
            tensors.append(each)
        else:
            key[0] = UNIQUE


def for_rules(argument: Any, type_of: Callable[[torch.Tensor], Tensor]) -> Any:
    if isinstance(argument, torch.Tensor):
        return type_of(argument)
    if type(argument) in _SEQUENCES:
        return [for_rules(each, type_of) for each in argument]
    if type(argument) in SYMBOLIC:
        return from_torch(argument)
    return claimed(argument) if type(argument) is torch.device else argument
