"""Fixtures that several folders share."""

import onnx
import pytest
from support.verified import parse


@pytest.fixture
def saved(tmp_path):
    def save(model):
        onnx.save(parse(model) if isinstance(model, str) else model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save
