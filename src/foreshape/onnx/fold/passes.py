"""Infer the model once, and run the passes over its graph and each subgraph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from foreshape.collector import without_collecting
from foreshape.dims import simplify
from foreshape.engine.inference import Inference, infer_graph, override_inputs
from foreshape.graph import Node
from foreshape.onnx.fold.branches import inline_branches, skip_idle_loop
from foreshape.onnx.fold.constants import Budget, ConstantFolder
from foreshape.onnx.fold.declarations import declare_inputs, refresh_declarations
from foreshape.onnx.fold.draft import Draft, Shared
from foreshape.onnx.fold.merging import Merger
from foreshape.onnx.fold.no_ops import drop_no_op
from foreshape.onnx.fold.reshapes import Reshaper
from foreshape.onnx.fold.scopes import captured_by
from foreshape.onnx.fold.sealing import seal_idle_stacks
from foreshape.onnx.fold.sizes import rebuild_sizes
from foreshape.onnx.fold.targets import fix_expand, fix_slice
from foreshape.onnx.fold.tidying import drop_unused_functions, prepare
from foreshape.onnx.fold.writing import write_back
from foreshape.onnx.reading import OnnxGraph, read_model

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Given:
    """What the user says of the model."""

    folder: Path | None = None
    dims: Mapping[str, int | str] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    assume: Sequence[str] = ()
    freeze: bool = False

    def infer(self, model: ModelProto, *, cautious: bool) -> Inference:
        graph = read_model(model, folder=self.folder, freeze=self.freeze)
        override_inputs(graph, self.inputs)
        return infer_graph(graph, self.dims, self.assume, cautious=cautious).raise_faults()


@without_collecting
def fold_in_place(model: ModelProto, given: Given, growth: int, progress: Progress) -> None:
    names = prepare(model, given.folder, given.freeze)
    progress("inferring")
    inference = given.infer(model, cautious=True)
    assert isinstance(inference.graph, OnnxGraph)
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    draft = Draft(inference.graph, inference.types, Shared(names, opset, inference.bodies))
    progress("folding")
    seal_idle_stacks(draft)
    with inference.run:
        draft.types.update({name: draft.types[name].map(simplify) for name in draft.given})
        _run_passes(draft, Budget(growth), progress)
    write_back(draft, is_main=True)
    declare_inputs(model.graph, inference, given.inputs)
    refresh_declarations(model.graph, draft.types, inference)
    drop_unused_functions(model)


def _run_passes(draft: Draft, budget: Budget, progress: Progress) -> None:
    inline_branches(draft)
    draft.sweep(skip_idle_loop, drop_no_op, Reshaper(), fix_expand, fix_slice)
    draft.prune()
    draft.sweep(Merger(), ConstantFolder(draft, budget, progress))
    draft.prune()
    draft.sweep(partial(_fold_subgraphs, budget, progress))
    rebuild_sizes(draft)
    draft.prune()
    draft.sweep(Merger())
    draft.prune()


def _fold_subgraphs(budget: Budget, progress: Progress, draft: Draft, node: Node) -> bool:
    bodies = [each for each in node.call.attributes.values() if isinstance(each, OnnxGraph)]
    if not bodies:
        return False
    for body in filter(draft.shared.bodies.__contains__, bodies):
        inner = Draft(body, draft.shared.bodies[body], draft.shared, body.captures())
        for name in inner.given[len(body.inputs) :]:
            outer = draft.shared.resolve(name)
            inner.types[outer] = draft.types[outer] if draft.is_constant(outer) else inner.types[name]
        _run_passes(inner, budget, progress)
        write_back(inner, is_main=False)
    node.inputs = [*node.inputs[: len(node.source.input)], *captured_by(node.source)]
    return False
