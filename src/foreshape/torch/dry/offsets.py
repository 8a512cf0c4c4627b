"""Where a view begins in its storage. Types do not hold that, so it is worked out when code asks."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves

from foreshape.dims import Dim
from foreshape.rules.strides import strides_of
from foreshape.torch.dry.evaluating import really
from foreshape.torch.dry.tape import Tape
from foreshape.torch.dtypes import TORCH_DTYPE_OF


def offset_of(tape: Tape, index: int, pin: Callable[[Dim], int]) -> int:
    """By taking the same views of a meta tensor. The first tensor of a storage is taken to begin at 0."""
    views = []
    for call, inputs, first, _ in tape.steps[::-1] if index != tape.owners[index] else ():
        if first <= index < first + call.output_count and index != tape.owners[index]:
            if not call.signature.aliasing.written or torch.Tag.inplace_view in call.overload.tags:
                views.append((call.map(pin), inputs, index - first))
            index = next(each for each in inputs if tape.owners[each] == tape.owners[index])
    if not views:
        return 0

    def blank(index: int) -> torch.Tensor:
        held = tape.types[index]
        sizes, strides = [*map(pin, held.dims)], [*map(pin, strides_of(held))]
        return torch.empty_strided(sizes, strides, dtype=TORCH_DTYPE_OF[held.dtype], device="meta")

    with really():
        tensor = blank(index)
        for call, inputs, position in views[::-1]:
            args, kwargs = call.arrange([tensor, *map(blank, inputs[1:])])  # type: ignore[list-item]
            tensor = tree_leaves(call.overload(*args, **kwargs))[position]
        return int(tensor.storage_offset())
