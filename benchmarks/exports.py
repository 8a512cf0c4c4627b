"""Real architectures as ONNX files, with tiny configs, random weights and dynamic axes, exported once."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.support import in_fresh_process

FOLDER = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "foreshape" / "exports"
LAYERS = 2
VOCABULARY = 99


class Export(NamedTuple):
    """`inputs` gives each a dtype and a shape. `sizes` are those that it is traced at, so it runs on them."""

    inputs: Mapping[str, tuple[str, tuple[int | str, ...]]]
    sizes: Mapping[str, int]


def _tokens(*names: str) -> Export:
    return Export(dict.fromkeys(names, ("int64", ("batch", "seq"))), {"batch": 2, "seq": 7})


def _decoder(heads: int) -> Export:
    cache = {
        f"past.{layer}.{part}": ("float32", ("batch", heads, "past", 8))
        for layer in range(LAYERS)
        for part in ("key", "value")
    }
    return Export(
        {"input_ids": ("int64", ("batch", "seq")), "attention_mask": ("int64", ("batch", "total")), **cache},
        {"batch": 2, "seq": 3, "past": 5, "total": 8},
    )


def _image(name: str = "pixel_values", channels: int = 3, h: int = 64, w: int = 96, **more: tuple) -> Export:
    return Export({name: ("float32", ("batch", channels, "h", "w")), **more}, {"batch": 2, "h": h, "w": w})


# A name ends in its exporter: `torch.onnx.export` with `dynamo` off or on.
EXPORTS = {
    "bert-script": _tokens("input_ids", "attention_mask"),
    "roberta-dynamo": _tokens("input_ids", "attention_mask"),
    "t5-encoder-script": _tokens("input_ids", "attention_mask"),
    "gpt2-script": _decoder(heads=4),
    "llama-script": _decoder(heads=2),
    "llama-dynamo": _decoder(heads=2),
    "resnet-script": _image(),
    "convnext-dynamo": _image(),
    "segformer-script": _image(),
    "vit-script": _image(h=32, w=32),
    "wav2vec2-script": Export(
        {"input_values": ("float32", ("batch", "samples"))}, {"batch": 2, "samples": 400}
    ),
    "whisper-encoder-script": Export(
        {"input_features": ("float32", ("batch", 16, "frames"))}, {"batch": 2, "frames": 60}
    ),
    "unet-script": _image("sample", h=16, w=24, timestep=("int64", ("batch",))),
    "vae-decoder-dynamo": _image("sample", channels=4, h=6, w=10),
}


def exported_models() -> dict[str, Path]:
    """The files by name. The first call takes a few minutes, and needs transformers and diffusers."""
    paths = {name: FOLDER / f"{name}.onnx" for name in EXPORTS}
    if missing := {name: path for name, path in paths.items() if not path.exists()}:
        FOLDER.mkdir(parents=True, exist_ok=True)
        in_fresh_process(_export, missing)
    return paths


def feeds(name: str, sizes: Mapping[str, int] | None = None) -> dict[str, np.ndarray]:
    """Inputs whose elements are valid, at the traced sizes but for those given."""
    export, random = EXPORTS[name], np.random.default_rng(0)
    sizes = {**export.sizes, **(sizes or {})}

    def fill(input_name: str, dtype: str, shape: list[int]) -> np.ndarray:
        if dtype == "float32":
            return random.standard_normal(shape, np.float32)
        return np.ones(shape, dtype) if "mask" in input_name else random.integers(2, VOCABULARY, shape)

    return {
        input_name: fill(input_name, dtype, [sizes.get(size, size) for size in shape])
        for input_name, (dtype, shape) in export.inputs.items()
    }


def _export(paths: Mapping[str, Path]) -> None:
    from benchmarks.exporting import export

    for name, path in paths.items():
        export(name, path)
