"""Stand-ins for `onnx.shape_inference` and for onnxruntime's `SymbolicShapeInference`."""

import os
import warnings
from pathlib import Path

from onnx import ModelProto, shape_inference

from foreshape.collector import without_collecting
from foreshape.engine.faults import Fault
from foreshape.engine.inference import infer_graph
from foreshape.errors import ModelError, ShapeError, UsageError
from foreshape.onnx.calls import OnnxCall
from foreshape.onnx.files import load_model, parse_model
from foreshape.onnx.output_names import annotate_keeping_output_names
from foreshape.onnx.reading import read_model
from foreshape.onnx.saving import save_model
from foreshape.onnx.writing import annotate


class InferenceError(ModelError, shape_inference.InferenceError):
    """The model cannot run. Code that catches onnx's error of this name catches this one too."""


def infer_shapes(
    model: ModelProto | bytes,
    check_type: bool = False,
    strict_mode: bool = False,
    data_prop: bool = False,
    *,
    keep_output_names: bool = False,
) -> ModelProto:
    """A copy of the model with every tensor annotated.

    A node that cannot run raises InferenceError under `strict_mode`, as a wrong dtype does under
    `check_type`. Otherwise it is a warning, and the rest is annotated. Values propagate whatever `data_prop`
    says. With `keep_output_names`, the sizes of outputs keep their declared names and hold no formula.
    """
    if isinstance(model, bytes):
        annotated = _parsed(model)
    elif isinstance(model, ModelProto):
        annotated = ModelProto()
        annotated.CopyFrom(model)
    else:
        hint = "; for a path, use infer_shapes_path" if isinstance(model, str | os.PathLike) else ""
        raise TypeError(f"infer_shapes takes a ModelProto or bytes, not a {type(model).__name__}{hint}")
    annotate_in_place(annotated, None, check_type, strict_mode, keep_output_names)
    return annotated


def _parsed(data: bytes) -> ModelProto:
    try:
        return parse_model(data)
    except UsageError as error:
        raise UsageError(f"cannot read these bytes: {error}") from None


def infer_shapes_path(
    model_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str] = "",
    check_type: bool = False,
    strict_mode: bool = False,
    data_prop: bool = False,
    *,
    keep_output_names: bool = False,
) -> None:
    """As `infer_shapes`, from file to file, with no weight in memory. By default it replaces the model."""
    for path in (model_path, output_path):
        if not isinstance(path, str | os.PathLike):
            hint = "; for a model, use infer_shapes" if isinstance(path, ModelProto) else ""
            raise TypeError(f"infer_shapes_path takes paths, not a {type(path).__name__}{hint}")
    model = load_model(model_path)
    annotate_in_place(model, Path(model_path).parent, check_type, strict_mode, keep_output_names)
    save_model(model, model_path, output_path or model_path)


class SymbolicShapeInference:
    """Holds the one function of onnxruntime's class that its users call."""

    @staticmethod
    def infer_shapes(
        in_mp: ModelProto,
        int_max: int = 2**31 - 1,
        auto_merge: bool = False,
        guess_output_rank: bool = False,
        verbose: int = 0,
        *,
        keep_output_names: bool = False,
    ) -> ModelProto:
        """`infer_shapes` in strict mode. Nothing is guessed, so the four options change nothing."""
        return infer_shapes(in_mp, strict_mode=True, keep_output_names=keep_output_names)


@without_collecting
def annotate_in_place(
    model: ModelProto, folder: Path | None, check_type: bool, strict_mode: bool, keep_output_names: bool
) -> list[str]:
    """Returns the operators that have no rule."""
    try:
        inference = infer_graph(read_model(model, folder=folder, checks=check_type or strict_mode))
    except ModelError as error:
        _report(str(error), fatal=strict_mode)
        return []
    if faults := inference.faults:
        mistyped = list(filter(_breaks_its_schema, faults)) if check_type and not strict_mode else []
        _report(str((mistyped or faults)[0]), fatal=strict_mode or bool(mistyped))
    (annotate_keeping_output_names if keep_output_names else annotate)(model, inference)
    return sorted({node.call.name for node in inference.unruled})


def _report(fault: str, fatal: bool) -> None:
    if fatal:
        raise InferenceError(fault) from None
    warnings.warn(f"the model cannot run: {fault}", stacklevel=4)


def _breaks_its_schema(fault: Fault) -> bool:
    call = fault.node.call
    if isinstance(call, OnnxCall) and call.schema:
        try:
            call.schema.check_inputs(fault.inputs[: len(fault.inputs) - len(call.captures)])
        except ShapeError:
            return True
    return False
