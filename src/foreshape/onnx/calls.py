"""Calls of ONNX operators, checked against their schemas, and of local functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foreshape import registry
from foreshape.engine.body import Body
from foreshape.engine.entry_points import lookup_installed
from foreshape.errors import ShapeError
from foreshape.graph import Call, Graph
from foreshape.onnx.schemas import find_schema
from foreshape.registry import Operator
from foreshape.types import Type


def qualified(domain: str, op_type: str) -> str:
    """The name under which an operator is registered."""
    return f"{domain}::{op_type}" if domain else op_type


class OnnxCall(Call):
    """A rule may also take `outputs`, the node's number of outputs, and `opset`, its domain's version.

    What subgraphs read from outside, `captures`, follows the node's own inputs.
    """

    __slots__ = ("captures", "fault", "schema", "version")

    def __init__(
        self,
        domain: str,
        op_type: str,
        version: int,
        attributes: Mapping[str, Any],
        output_count: int,
        kinds: Mapping[str, int] | None = None,
    ) -> None:
        """`kinds` are the AttributeProto types of the attributes, where they came from a model."""
        name = qualified(domain, op_type)
        operator = registry.lookup(name, version) or lookup_installed(name, version)
        self.version = version
        self.schema = schema = find_schema(domain, op_type, version)
        self.captures: Sequence[str] = ()
        self.fault = schema and schema.attribute_fault(kinds or dict.fromkeys(attributes, 0), output_count)
        super().__init__(name, operator, attributes, output_count)
        if operator is not None:
            wanted = operator.keywords
            self.arguments = arguments = dict(self.arguments)
            arguments.update(schema.defaults(wanted, attributes) if schema else ())
            if wanted and "outputs" in wanted:
                arguments["outputs"] = output_count
            if wanted and "opset" in wanted:
                arguments["opset"] = version

    @property
    def title(self) -> str:
        return f"{self.name}, opset {self.version}"

    def infer(self, inputs: Sequence[Type | None]) -> Any:
        assert self.operator is not None
        arguments = self.arguments
        if self.fault:
            raise ShapeError(self.fault)
        if self.bodies:
            own = len(inputs) - len(self.captures)
            captured: Any = dict(zip(self.captures, inputs[own:]))
            inputs = inputs[:own]
            arguments = {k: Body(v, captured) if isinstance(v, Graph) else v for k, v in arguments.items()}
        if self.schema:
            self.schema.check_inputs(inputs)
        try:
            return self.operator.rule(*inputs, **arguments)
        except TypeError:
            _check_signature(self.operator, inputs, arguments)
            raise

    def blank_outputs(self, inputs: Sequence[Type | None]) -> list[Type]:
        if self.schema is None:
            return super().blank_outputs(inputs)
        return self.schema.output_dtypes(inputs, self.output_count)

    def back_ends(self) -> Sequence[Callable[..., Any]]:
        from foreshape.onnx.back_ends import cpu_kernels, reference_evaluator

        return cpu_kernels, reference_evaluator


def _check_signature(operator: Operator, inputs: Sequence[Type | None], arguments: Mapping[str, Any]) -> None:
    """Without a schema, the rule's own signature says what a node must have."""
    try:
        inspect.signature(operator.rule).bind(*inputs, **arguments)
    except TypeError as error:
        raise ShapeError(f"its inputs or attributes do not fit the operator: {error}") from None


class FunctionCall(Call):
    """A call of one of the model's own functions, whose body was read with this call's attributes."""

    __slots__ = ()

    def __init__(self, name: str, body: Graph, output_count: int) -> None:
        def rule(*inputs: Type | None) -> list[Type]:
            if output_count > len(body.outputs):
                raise ShapeError(f"it has {output_count} outputs, and the function has {len(body.outputs)}")
            return Body(body, {}).infer([*inputs, *[None] * (len(body.inputs) - len(inputs))])

        super().__init__(name, Operator(name, rule, needs="all", optional_outputs=True), {}, output_count)
        self.bodies = (body,)
