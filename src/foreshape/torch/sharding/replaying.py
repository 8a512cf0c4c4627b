"""Run a planned graph on one rank: each operator on pieces, and a redistribution wherever the plan has one."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from foreshape.analyses.sharding.collectives import Step
from foreshape.analyses.sharding.layouts import Layout, Split
from foreshape.analyses.sharding.parts import Parts
from foreshape.analyses.sharding.plans import ShardPlan
from foreshape.analyses.sharding.routes import Route
from foreshape.dims import Expr, substitute, substitute_in
from foreshape.errors import ModelError, UsageError
from foreshape.graph import Node
from foreshape.torch.calls import AtenCall
from foreshape.torch.dtypes import DTYPE_OF, TORCH_DTYPE_OF
from foreshape.torch.program.records import numbers_in, solve
from foreshape.torch.sharding.moving import Ranks
from foreshape.torch.sharding.running import in_numbers, run_call
from foreshape.types import FLOATS, Tensor


def require_replayable(plan: ShardPlan) -> None:
    types: Mapping[str, Any] = plan.inference.types
    for node in plan.inference.graph.nodes:
        if not isinstance(node.call, AtenCall) and not node.call.name.startswith(("python::", "export::")):
            cause = "it is no ATen operator"
        elif getattr(node, "is_backward", False):
            cause = "it is part of a backward pass"
        elif getattr(node, "is_read", False) and types[node.outputs[0]].value is None:
            cause = "Python reads its data, and may go another way on other data"
        elif node.call.name.startswith("aten::as_strided") and plan.steps:
            cause = "it rests on strides, which pieces do not keep"
        else:
            continue
        raise UsageError(f"the plan cannot be applied because of {node}: {cause}")


class Replay:
    """One call."""

    def __init__(self, plan: ShardPlan, ranks: Ranks) -> None:
        self._plan, self._ranks, self._graph = plan, ranks, plan.inference.graph
        self._types: Mapping[str, Any] = plan.inference.types
        self._sizes: dict[str, Any] = {}
        self._copies: dict[str, dict[Layout, Any]] = {}  # this rank's pieces of each live tensor
        self._device = torch.device(ranks.device_mesh.device_type)
        first = next(iter([*self._graph.initializers, *self._graph.inputs]), None)
        self._home = (
            first and self._types[first].device
        )  # where it was planned, which the mesh's device replaces

    def run(self, inputs: Mapping[str, Any], constants: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        self._bind({name: inputs.get(name) for name in self._graph.inputs})
        for name in self._graph.inputs:
            self._take(name, inputs[name])
        for name, tensor in constants.items():
            self._take(name, tensor.to(self._device) if self._types[name].device == self._home else tensor)
        for node in self._graph.nodes:
            self._run_node(node, self._plan.steps.get(node))
            for name in (*node.inputs, *node.outputs):
                if self._plan.problem.last_reader.get(name, node) is node and name not in self._graph.outputs:
                    self._copies.pop(name, None)
        return {name: self._deliver(name) for name in self._graph.outputs}

    def _bind(self, inputs: Mapping[str, Any]) -> None:
        pairs = []
        for name, given in inputs.items():
            planned, is_tensor = self._types[name], isinstance(given, torch.Tensor)
            found = Tensor(DTYPE_OF[given.dtype], given.shape) if is_tensor else given
            if given is None or (is_tensor and (found.dtype, found.rank) != (planned.dtype, planned.rank)):
                raise ModelError(f'the plan is for an input "{name}" of {planned}, and the call has {found}')
            pairs += [
                (name, *pair) for pair in zip(numbers_in(planned), found.dims if is_tensor else [given])
            ]
        for _ in range(2):  # the second turn solves sums such as past + seq
            self._sizes.update(solve((substitute(size, self._sizes), number) for _, size, number in pairs))
        for name, size, number in pairs:
            if substitute(size, self._sizes) != number:
                raise ModelError(
                    f'the plan is for an input "{name}" of {self._types[name]}; {size} is not {number}'
                )
        self._check_conditions()

    def _check_conditions(self) -> None:
        inference = self._plan.inference
        for each in (*inference.guards, *inference.run.requirements, *self._plan.requirements):
            if substitute_in(each.condition, self._sizes) is False:
                sizes = ", ".join(f"{name}={size}" for name, size in self._sizes.items())
                raise ModelError(f"the plan holds only where {each.condition}, and the call has {sizes}")

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple([in_numbers(size, self._sizes) for size in self._types[name].dims])

    def _layout(self, layout: Layout) -> Layout:
        return tuple(
            [Split(p.axis, in_numbers(p.blocks, self._sizes)) if isinstance(p, Split) else p for p in layout]
        )

    def _take(self, name: str, given: Any) -> None:
        layout = self._plan[name].layout
        if isinstance(given, DTensor):
            placements = self._ranks.placements(self._layout(layout))
            given = (
                given if list(given.placements) == placements else given.redistribute(placements=placements)
            ).to_local()
        elif isinstance(given, torch.Tensor):
            given = self._ranks.cut(given, self._layout(layout))
        self._copies[name] = {layout: given}

    def _deliver(self, name: str) -> Any:
        sharded = self._plan[name]
        piece = self._copies[name][sharded.layout]
        return (
            self._ranks.wrap(piece, self._shape(name), self._layout(sharded.layout))
            if sharded.is_sharded
            else piece
        )

    def _follow(self, name: str, route: Route) -> Any:
        copies = self._copies[name]
        piece = copies[route.hops[0].before]
        for hop in route.hops:
            in_sizes = hop._replace(before=self._layout(hop.before), after=self._layout(hop.after))
            piece = self._ranks.move(piece, self._shape(name), in_sizes)
            if hop.times:
                copies[hop.after] = piece
        return piece

    def _run_node(self, node: Node, step: Step | None) -> None:
        whole = self._ranks.mesh.whole
        if not isinstance(node.call, AtenCall):  # arithmetic on sizes, which inference has done
            self._copies.update({name: {whole: self._number(name)} for name in node.outputs})
            return
        layouts = step.choice.outputs if step else (whole,) * len(node.outputs)
        inputs = [self._operand(node, position, step) for position in range(len(node.inputs))]
        made = self._compute(node, node.call, inputs, step)
        for position, (name, layout, result) in enumerate(zip(node.outputs, layouts, made)):
            if self._plan.problem.unsplit.get(name) == name:  # on pieces, it may have come out as a view
                result = result.clone()
            self._copies[name] = {layout: result}
            if layout == whole:
                self._learn(node, name, result)
            if step and position in step.after:
                self._copies[name] = {self._plan[name].layout: self._follow(*step.after[position])}

    def _number(self, name: str) -> Any:
        held = self._types[name]
        if held.value is None:
            raise UsageError(f'the plan cannot run: nothing gives the value of "{name}"')
        number = in_numbers(held.item(), self._sizes)
        return bool(number) if held.dtype == "bool" else number

    def _operand(self, node: Node, position: int, step: Step | None) -> Any:
        name, whole = node.inputs[position], self._ranks.mesh.whole
        layout = step.choice.inputs[position] if step else whole
        if layout is None and not isinstance(self._copies[name].get(whole), int | float):
            return Tensor(self._types[name].dtype, self._shape(name))
        piece = (
            self._follow(*step.before[position])
            if step and position in step.before
            else self._copies[name][layout or whole]
        )
        if step and step.choice.once:
            piece = self._ranks.once(piece, [axis for index, axis in step.choice.once if index == position])
        autocast = getattr(node.call, "autocast", None)
        if autocast and isinstance(piece, torch.Tensor) and self._types[name].dtype in FLOATS - {"float64"}:
            return piece.to(TORCH_DTYPE_OF[autocast])
        return piece

    def _compute(self, node: Node, call: AtenCall, inputs: list[Any], step: Step | None) -> Sequence[Any]:
        changes: Mapping[int | str, Any] = {}
        if step and any(layout != self._ranks.mesh.whole for layout in step.choice.outputs):
            results = [Tensor(self._types[name].dtype, self._shape(name)) for name in node.outputs]
            pieces = [
                self._ranks.piece_shape(each.dims, layout)
                for each, layout in zip(results, step.choice.outputs)
            ]  # type: ignore[arg-type]
            if not any(map(prod, pieces)):  # some kernels refuse a piece that is empty
                dtypes = [TORCH_DTYPE_OF[each.dtype] for each in results]
                return [
                    torch.empty(shape, dtype=dtype, device=self._device)
                    for shape, dtype in zip(pieces, dtypes)
                ]
            changes = self._local(node, inputs, results, pieces)
        if (
            call.signature.aliasing.written == (0,)
            and node.outputs
            and node.inputs[0] not in self._plan.problem.unsplit
        ):
            inputs[0] = inputs[0].clone()  # a piece may be a view where the whole was not
        is_home = not node.outputs or self._types[node.outputs[0]].device == self._home
        return run_call(call, inputs, self._sizes, changes, self._device if is_home else None)

    def _local(
        self, node: Node, inputs: list[Any], results: list[Tensor], pieces: list[Any]
    ) -> Mapping[int | str, Any]:
        parts = self._plan.problem.site(node).parts
        if parts is None or parts.operator.local is None:
            return {}
        given = [
            Tensor(DTYPE_OF[each.dtype], each.shape) if isinstance(each, torch.Tensor) else self._bound(name)
            for name, each in zip(node.inputs, inputs)
        ]
        assert isinstance(node.call, AtenCall)
        call = node.call.map(lambda size: substitute(size, self._sizes))
        return Parts(parts.operator, call, given, results).local(pieces)

    def _bound(self, name: str) -> Any:
        return self._types[name].map(lambda size: substitute(size, self._sizes))

    def _learn(self, node: Node, name: str, result: Any) -> None:
        """Take the sizes that data decides; and see that a value which Python read is the one that it read then."""
        held, is_tensor = self._types[name], isinstance(result, torch.Tensor)
        pairs = zip(held.shape or (), result.shape) if is_tensor else zip(held.value or (), [result])
        if learned := solve(
            (substitute(size, self._sizes), n) for size, n in pairs if isinstance(size, Expr)
        ):
            self._sizes.update(learned)
            self._check_conditions()
        if getattr(node, "is_read", False):
            found = result.flatten().tolist() if is_tensor else [result]
            if found != (planned := [in_numbers(each, self._sizes) for each in held.elements]):
                raise ModelError(
                    f"the code reads {found} at {node.location}, and the plan follows {planned}; "
                    "plan with an example like this call"
                )
