"""How arithmetic is counted, whatever the dialect. Most of these serve as the `flops` of an operator."""

from collections.abc import Sequence
from typing import Any, Final

from foreshape.analyses.schedule import UNCOUNTED, Flops
from foreshape.dims import Dim, product
from foreshape.errors import Undecided
from foreshape.types import Tensor

NORMALIZING: Final = 5  # for each element of a softmax or a normalisation

FREE: Final = Flops()  # it only moves or makes elements
IRREGULAR: Final = Flops(0, UNCOUNTED)  # no products, and other work that depends on the data or the kernel

Outputs = Sequence[Any]


def first_tensor(items: Sequence[Any]) -> Tensor:
    """Lists are looked into."""
    leaves = (leaf for each in items for leaf in (each if isinstance(each, list | tuple) else (each,)))
    found = next((leaf for leaf in leaves if isinstance(leaf, Tensor)), None)
    if found is None:
        raise Undecided("there is no tensor")
    return found


def count_of(items: Sequence[Any]) -> Dim:
    """The elements of the first tensor among these."""
    tensor = first_tensor(items)
    return UNCOUNTED if tensor.shape is None and tensor.unranked_count is None else tensor.count


def per_output(*_: Any, results: Outputs) -> Flops:
    return Flops(other=count_of(results))


def per_input(*arguments: Any) -> Flops:
    return Flops(other=count_of(arguments))


def normalizing(*arguments: Any) -> Flops:
    return Flops(other=NORMALIZING * count_of(arguments))


def multiplied(outputs: Dim, depth: Dim, bias: object = None) -> Flops:
    """Each of so many outputs is a sum of `depth` products."""
    return Flops(2 * outputs * depth, 0 if bias is None else outputs)


def convolved(narrow: Tensor, weight: Tensor, output: Tensor, bias: object = None) -> Flops:
    """`narrow` has one element for each window and channel: the output, or the input of a transposed one."""
    return Flops(2 * narrow.count * product(weight.dims[1:]), 0 if bias is None else output.count)


def attended(queries: Dim, keys: Dim, key_size: Dim, value_size: Dim) -> Flops:
    """`queries` counts every head and batch. A mask, causal or not, takes nothing off."""
    return Flops(2 * queries * keys * (key_size + value_size), NORMALIZING * queries * keys)


def added(*parts: Flops) -> Flops:
    return Flops(sum(part.products for part in parts), sum(part.other for part in parts))
