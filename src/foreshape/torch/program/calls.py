"""The calls of an exported program. Where a rule cannot answer, they turn to what the exporter recorded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from torch._ops import OpOverload

from foreshape.dims import current
from foreshape.errors import ShapeError, Undecided
from foreshape.graph import Call
from foreshape.registry import Operator
from foreshape.rules.strides import laid_like
from foreshape.torch.calls import Arguments, AtenCall, TemplateCall
from foreshape.torch.devices import placed
from foreshape.torch.ops.views import reshape, view
from foreshape.torch.program.records import as_recorded
from foreshape.torch.program.steps import leaves, operands_of, recorded
from foreshape.torch.signatures import signature_of
from foreshape.torch.variants import operator_of
from foreshape.types import FLOATS, Tensor, Type


def _decline(*_: Any, **__: Any) -> None:
    raise Undecided("the operator has no rule")


@lru_cache(1024)
def without_rule(name: str) -> Operator:
    """No kernel is asked: a file could name any, and the record is what the meta kernel said."""
    return Operator(name, _decline, random=True)


def program_operator(overload: OpOverload) -> Operator:
    found = operator_of(overload) or without_rule(signature_of(overload).name)
    return _lenient(found) if found.rule is view else found


@lru_cache(16)
def _lenient(viewing: Operator) -> Operator:
    """The exporter has seen that the view exists, and it knows the layouts of more kernels than we do."""
    return replace(viewing, rule=reshape)


class ProgramCall(Call):
    forgets = False  # its outputs are overwritten later, so what is known of their elements does not last
    is_number = False  # it gives a Python number

    def infer(self, inputs: Sequence[Any]) -> Any:
        try:
            found = super().infer(inputs)
        except Undecided:
            found = self._as_recorded(inputs)
        if type(found) is Tensor and not self.forgets:
            return found
        outputs = [found] if type(found) is Tensor else found[: self.output_count]
        if len(outputs) < self.output_count:
            raise ShapeError(f"it gives {len(outputs)} tensors, and the program takes {self.output_count}")
        return list(map(forgotten, outputs)) if self.forgets else outputs

    def _as_recorded(self, inputs: Sequence[Any]) -> list[Tensor]:
        step = current().node.source
        given = [recorded(each.meta.get("val")) for each in self.operands(step)]
        outputs = list(map(recorded, leaves(step.meta.get("val"))))
        if len(outputs) != self.output_count:
            raise Undecided("the exporter recorded nothing")
        return as_recorded(self.name, [*zip(given, inputs)], outputs)

    def operands(self, step: Any) -> list[Any]:
        """The steps that feed the node's inputs."""
        return operands_of(step)


class OverloadCall(ProgramCall, AtenCall):
    autocast: str | None = None  # the dtype to which autocast converts its inputs

    def arrange(self, inputs: Sequence[Type | None]) -> Arguments:
        if self.autocast:
            inputs = [_converted(each, self.autocast) for each in inputs]
        return super().arrange(inputs)

    def operands(self, step: Any) -> list[Any]:
        args, kwargs = self.signature.complete(step.args, step.kwargs)
        return [each for each in leaves((args, [*kwargs.values()])) if type(each) is type(step)]


class OtherCall(ProgramCall, TemplateCall):
    """Of Python's arithmetic, a higher-order operator, or an operator whose library is not loaded."""

    def infer(self, inputs: Sequence[Any]) -> Any:
        found = super().infer(inputs)
        if not self.bodies:
            return found
        models = map(recorded, leaves(current().node.source.meta.get("val")))
        return [_laid_as(each, next(models, each)) for each in found]


def forgotten(x: Tensor) -> Tensor:
    return (
        x
        if x.value is None and x.span is None
        else Tensor(x.dtype, x.shape, strides=x.strides, device=x.device)
    )


def _converted(x: Any, dtype: str) -> Any:
    if x.dtype not in FLOATS or x.dtype in (dtype, "float64"):
        return x
    return placed(laid_like(x.with_dtype(dtype), (x,)), x.device)


def _laid_as(x: Tensor, model: Tensor) -> Any:
    """Joining branches or turns keeps neither strides nor device. PyTorch requires that they agree."""
    is_comparable = x.shape is not None and len(model.shape or ()) == x.rank
    return placed(laid_like(x, (model,)) if is_comparable else x, model.device)
