"""Why no formula gives the value of a tensor."""

from collections.abc import Mapping
from typing import Final

from foreshape.dims import Expr, is_exact
from foreshape.graph import Graph
from foreshape.types import FLOATS, Tensor, Type

MAX_TRACED: Final = 256  # tensors


def cause_of_unknown_value(name: str, graph: Graph, types: Mapping[str, Type]) -> str:
    """It is data, unless all that it is computed from follows from constants and sizes."""
    traced, has_floats = [name], False
    for each in traced:
        tensor, node = types[each], graph.producers.get(each)
        if isinstance(tensor, Tensor) and _follows_from_sizes(tensor):
            has_floats |= tensor.dtype in FLOATS
            continue
        operator = node and node.call.operator
        if not node or not operator or operator.random or node.call.bodies or len(traced) > MAX_TRACED:
            return f'it is read from the data of "{name}"'
        traced += [source for source in dict.fromkeys(node.inputs) if source and source not in traced]
    obstacle = "float rounding rules out a formula for" if has_floats else "no formula gives"
    return f'{obstacle} "{name}", which is computed from sizes'


def _follows_from_sizes(tensor: Tensor) -> bool:
    return tensor.value is not None and all(is_exact(each) for each in tensor.value if isinstance(each, Expr))
