"""What ONNX's operators cost, and where they run. It is loaded only for cost, placement and sharding."""

import re
from typing import Final

from foreshape.analyses.schedule import Dialect, Traits
from foreshape.analyses.schedule.traits import stated_by
from foreshape.graph import Call, Node
from foreshape.onnx.calls import FunctionCall
from foreshape.onnx.costs import arithmetic, control, residence
from foreshape.onnx.costs.products import PRODUCTS

_SCOPES: Final = "pkg.torch.onnx.name_scopes"  # a list of paths, from the model's down to the node's own name
_QUOTED: Final = re.compile(r"'([^']*)'")


def traits_of(call: Call) -> Traits:
    name = call.name
    if call.operator is None:
        return Traits(has_rule=False)
    flops = PRODUCTS.get(name, arithmetic.FLOPS.get(name))
    return stated_by(call, residence.traits_of(name, is_listed=flops is not None)._replace(flops=flops))


def module_of(node: Node) -> str:
    """PyTorch's newer exporter puts the path in the metadata, and the older one in the name."""
    for entry in node.source.metadata_props:
        if entry.key == _SCOPES:
            return "".join(_QUOTED.findall(entry.value)[-2:-1])
    return node.module


DIALECT: Final = Dialect(
    traits_of,
    control.entries_of,
    module_of,
    is_function=lambda call: isinstance(call, FunctionCall),
    is_eager=False,
    fills={"ConstantOfShape"},
)
