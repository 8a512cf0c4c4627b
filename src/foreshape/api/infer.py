"""`fs.infer`: hand a model to its dialect."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foreshape.api.result import Result
from foreshape.engine.inference import infer_graph, override_inputs
from foreshape.errors import UsageError


def infer(
    model: Any,
    *,
    dims: Mapping[str, int | str] | None = None,
    inputs: Any = None,
    assume: Sequence[str] = (),
    freeze: bool = False,
    strict: bool = True,
) -> Result:
    """Work out every tensor of a model.

    `dims` binds input sizes by name, `inputs` replaces the declared types of inputs, and `assume` adds
    facts such as "seq <= 4096". `freeze` makes constants of initializers that are inputs too. A model
    that cannot run raises ModelError, unless `strict` is off: then see `result.faults`.
    """
    graph = _read_onnx(model, freeze)
    override_inputs(graph, inputs or {})
    return Result(lambda sizes: infer_graph(graph, sizes, assume), dims or {}, strict)


def _read_onnx(model: Any, freeze: bool) -> Any:
    from onnx import ModelProto

    from foreshape.onnx.files import load_model
    from foreshape.onnx.reading import read_model

    if isinstance(model, str | os.PathLike):
        return read_model(load_model(Path(model)), folder=Path(model).parent, freeze=freeze)
    if isinstance(model, ModelProto):
        return read_model(model, freeze=freeze)
    raise UsageError(f"cannot infer a {type(model).__name__}; give a path or a model")
