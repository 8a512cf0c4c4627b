"""Load a model file, without its external data."""

from pathlib import Path

import onnx


def load_model(path: Path) -> onnx.ModelProto:
    return onnx.load(path, load_external_data=False)
