"""The nodes and the graph that a dry run gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from foreshape.graph import Call, Graph, Node
from foreshape.torch.dry.sites import Line
from foreshape.torch.dry.tape import Site

PYTHON: Final = Call("Python", None, {}, 0)  # of a node that stands for a line of code, and is in no graph


class DryNode(Node):
    __slots__ = ("site",)

    def __init__(self, call: Call, inputs: Sequence[str], outputs: Sequence[str], site: Site) -> None:
        self.call, self.inputs, self.outputs, self.site, self.source = call, inputs, outputs, site, None

    @property
    def label(self) -> str:
        return self.outputs[0] if self.outputs else self.module or "top level"

    @property
    def module(self) -> str:
        """In the backward pass, that of the forward node which it differentiates."""
        return self.site.layer.path if self.site.layer else ""

    @property
    def location(self) -> str:
        return str(Line(*self.site.line))

    @property
    def is_backward(self) -> bool:
        return self.site.is_backward

    @property
    def is_read(self) -> bool:
        """Whether it hands a value to Python, as `item`, `tolist` and `bool` do."""
        return self.site.is_read


class DryGraph(Graph):
    buffers: list[str]  # the initializers that are not parameters
    frozen: list[str]  # the parameters that need no gradient
    roles: Mapping[str, str]  # of the tensors that are "gradients" or "optimiser state"
    tensors: Mapping[str, Callable[[], Any]]  # loads a constant as a real tensor; None if it is not known
    # Where a model was traced: its inputs by name, in the arguments of a real call; and what it would
    # return, given its outputs by name.
    feed: Callable[[Sequence[Any], Mapping[str, Any]], dict[str, Any]]
    pack: Callable[[Mapping[str, Any]], Any]
