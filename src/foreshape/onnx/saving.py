"""Write a model that came from a file, with its weights streamed through unchanged."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Final

from onnx import ModelProto

from foreshape.atomic import write_atomically
from foreshape.engine.inference import Inference
from foreshape.onnx.files import load_model
from foreshape.onnx.output_names import annotate_keeping_output_names
from foreshape.onnx.text import print_text, text_format_of
from foreshape.onnx.weights import with_weights, write_with_weights
from foreshape.onnx.writing import annotate

_LOCATION_KEY: Final = b"\x0a\x08location"  # as every tensor with external data is serialised

_Path = str | os.PathLike[str]


def save_annotated(
    source_path: _Path, inference: Inference, out_path: _Path, keep_output_names: bool = False
) -> None:
    """Write the model in `source_path`, of which `inference` was made, with every tensor annotated."""
    model = load_model(source_path)
    (annotate_keeping_output_names if keep_output_names else annotate)(model, inference)
    save_model(model, source_path, out_path)


def save_model(model: ModelProto, source_path: _Path, out_path: _Path) -> None:
    """Write a model that `load_model(source_path)` gave, however it has been edited since.

        model = load_model(source)
        del model.graph.node[3]  # tensors too may be added, renamed, copied or dropped
        save_model(model, source, out)

    Weights that were left in the source are streamed from it, and external data is copied if `out_path` is in
    another folder. The name of `out_path` chooses the format. It is written whole or not at all, and may be
    the source itself.
    """
    source, out = Path(source_path), Path(out_path)
    serialised = model.SerializeToString()
    with ExitStack() as undo:
        with write_atomically(out) as file:
            if _LOCATION_KEY in serialised:
                from foreshape.onnx.external import carry_external_data

                model = ModelProto.FromString(serialised)  # a copy, since locations may change
                carry_external_data(model, source.parent, out, undo)
                serialised = model.SerializeToString()
            if text_format := text_format_of(out):
                file.write(print_text(with_weights(model), text_format))
            else:
                write_with_weights(serialised, file)
            if out.is_file() and out.samefile(source):  # the only copy: it must outlast a power cut
                file.flush()
                os.fsync(file.fileno())
        undo.pop_all()
