"""Build each architecture that `exports` lists, and export it."""

import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import diffusers
import torch
import transformers
from torch import nn

from benchmarks.exports import EXPORTS, LAYERS, VOCABULARY, feeds

LAYERED = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**LAYERED, "vocab_size": VOCABULARY, "max_position_embeddings": 64}


def _model(kind: str, auto: type = transformers.AutoModel, **config: object) -> nn.Module:
    return auto.from_config(transformers.AutoConfig.for_model(kind, **config), attn_implementation="eager")


class VaeDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[8, 16],
            norm_num_groups=4,
        )

    def forward(self, sample: torch.Tensor) -> object:
        return self.vae.decode(sample)


BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "bert": lambda: _model("bert", **TEXT),
    "roberta": lambda: _model("roberta", **TEXT),
    "t5-encoder": lambda: _model(
        "t5", vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=LAYERS, num_heads=4
    ).get_encoder(),
    "gpt2": lambda: _model(
        "gpt2",
        transformers.AutoModelForCausalLM,
        vocab_size=VOCABULARY,
        n_embd=32,
        n_layer=LAYERS,
        n_head=4,
        n_positions=64,
    ),
    "llama": lambda: _model("llama", transformers.AutoModelForCausalLM, num_key_value_heads=2, **TEXT),
    "resnet": lambda: _model("resnet", embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1, 2, 2, 1]),
    "convnext": lambda: _model("convnext", hidden_sizes=[8, 16, 16, 32], depths=[1, 1, 2, 1]),
    "segformer": lambda: _model(
        "segformer",
        transformers.AutoModelForSemanticSegmentation,
        hidden_sizes=[8, 16, 20, 32],
        depths=[1, 1, 1, 1],
        decoder_hidden_size=16,
    ),
    "vit": lambda: _model("vit", image_size=32, patch_size=8, **LAYERED),
    "wav2vec2": lambda: _model(
        "wav2vec2",
        conv_dim=[16] * 3,
        conv_kernel=[10, 3, 3],
        conv_stride=[5, 2, 2],
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        **LAYERED,
    ),
    "whisper-encoder": lambda: _model(
        "whisper",
        num_mel_bins=16,
        max_source_positions=30,
        d_model=32,
        encoder_layers=LAYERS,
        encoder_attention_heads=4,
        encoder_ffn_dim=48,
        decoder_layers=1,
        decoder_attention_heads=4,
    ).get_encoder(),
    "unet": lambda: diffusers.UNet2DModel(
        down_block_types=["DownBlock2D", "DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D", "UpBlock2D"],
        block_out_channels=[8, 16, 16],
        layers_per_block=1,
        norm_num_groups=4,
    ),
    "vae-decoder": VaeDecoder,
}


class Flat(nn.Module):
    """Tensors in and tensors out, with a decoder's cache spread among them."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self.names, tensors))
        past = [given.pop(name) for name in self.names if name.startswith("past.")]
        if not past:
            return (self.model(**given)[0],)
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2])):
            cache.update(key, value, layer)
        logits = self.model(**given, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export(name: str, path: Path) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    torch.manual_seed(0)
    architecture, _, exporter = name.rpartition("-")
    inputs = EXPORTS[name].inputs
    axes = {
        each: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for each, (_, shape) in inputs.items()
    }
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    partial = path.with_suffix(".partial")
    torch.onnx.export(
        Flat(BUILDERS[architecture](), list(inputs)).eval(),
        tuple(map(torch.from_numpy, feeds(name).values())),
        partial,
        input_names=list(inputs),
        output_names=["output", *(each.replace("past", "present") for each in inputs if "past" in each)],
        verbose=False,
        **options,
    )
    partial.replace(path)
