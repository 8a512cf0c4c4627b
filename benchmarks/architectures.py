"""Real architectures from transformers and diffusers, with tiny configs and random weights."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

import foreshape as fs
from foreshape.dims import substitute

VOCABULARY = 99

Sizes = Mapping[str, int]


class Architecture(NamedTuple):
    make: Callable[[int], torch.nn.Module]  # given a depth, where the architecture has one
    inputs: Mapping[str, Any]  # as `fs.infer` takes them
    sizes: Sequence[Sizes]  # two sets at which it runs

    def build(self, layers: int = 2) -> torch.nn.Module:
        torch.manual_seed(0)
        return self.make(layers).eval()

    def examples(self, sizes: Sizes) -> dict[str, Any]:
        """Real inputs at these sizes, to pass by keyword. Masks are all ones."""

        def example(text: str, is_mask: bool) -> torch.Tensor:
            declared = fs.parse_type(text)
            shape, dtype = (
                [substitute(size, sizes) for size in declared.shape],
                getattr(torch, declared.dtype),
            )
            if is_mask:
                return torch.ones(shape, dtype=dtype)
            return torch.randn(shape) if dtype.is_floating_point else torch.randint(3, VOCABULARY, shape)

        return {
            name: tree_map_only(str, lambda text, name=name: example(text, "mask" in name), given)
            for name, given in self.inputs.items()
        }


class WithCache(torch.nn.Module):
    """A decoder that takes its cache as pairs of tensors."""

    def __init__(self, decoder: torch.nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, input_ids: Any, attention_mask: Any, past: Any) -> Any:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer in range(self.decoder.config.num_hidden_layers):
            cache.update(*past, layer)
        return self.decoder(input_ids=input_ids, attention_mask=attention_mask, cache=cache)


def _transformer(name: str, depths: str = "num_hidden_layers", /, **settings: Any) -> Callable[[int], Any]:
    def make(layers: int) -> torch.nn.Module:
        model = getattr(import_module("transformers"), name)
        return model(model.config_class(**settings, **dict.fromkeys(depths.split(), layers)))

    return make


def _diffuser(name: str, depths: str = "", **settings: Any) -> Callable[[int], Any]:
    return lambda layers: getattr(import_module("diffusers"), name)(
        **settings, **dict.fromkeys(depths.split(), layers)
    )


_WIDTHS = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
_TEXT = {**_WIDTHS, "vocab_size": VOCABULARY}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TWO_SIDED = {
    "vocab_size": VOCABULARY, "d_model": 32, "encoder_attention_heads": 4, "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "decoder_start_token_id": 1,
}  # fmt: skip
_SPEECH = {
    **_WIDTHS, "conv_dim": (8, 8, 8), "conv_kernel": (10, 3, 3), "conv_stride": (5, 2, 2),
    "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip
_UNET = {"block_out_channels": (16, 32), "norm_num_groups": 8}
_TOKENS = {"input_ids": "int64[batch, seq]", "attention_mask": "int64[batch, seq]"}
_TARGET = {"decoder_input_ids": "int64[batch, target]"}
_IMAGE_SIZES = [{"batch": 3, "h": 96, "w": 64}, {"batch": 4, "h": 128, "w": 160}]
_LATENT_SIZES = [{"batch": 3, "h": 8, "w": 12, "seq": 5}, {"batch": 4, "h": 16, "w": 20, "seq": 9}]


def _text(make: Callable[[int], Any], **more: str) -> Architecture:
    sizes = [{"batch": 3, "seq": 7, "target": 5}, {"batch": 4, "seq": 19, "target": 11}]
    return Architecture(make, {**_TOKENS, **more}, sizes if more else _only(sizes, "batch", "seq"))


def _cached(make: Callable[[int], Any], heads: int = 2, width: int = 8) -> Architecture:
    past = [f"float32[batch, {heads}, past, {width}]"] * 2
    return Architecture(
        lambda layers: WithCache(make(layers)),
        {"input_ids": "int64[batch, seq]", "attention_mask": "int64[batch, past + seq]", "past": past},
        [{"batch": 3, "seq": 7, "past": 5}, {"batch": 4, "seq": 2, "past": 17}],
    )


def _vision(make: Callable[[int], Any], sizes: Sequence[Sizes] = _IMAGE_SIZES, **more: Any) -> Architecture:
    return Architecture(make, {"pixel_values": "float32[batch, 3, h, w]", **more}, sizes)


def _speech(make: Callable[[int], Any]) -> Architecture:
    inputs = {"input_values": "float32[batch, samples]", "attention_mask": "int64[batch, samples]"}
    return Architecture(make, inputs, [{"batch": 3, "samples": 400}, {"batch": 4, "samples": 777}])


def _only(sizes: Sequence[Sizes], *names: str) -> list[Sizes]:
    return [{name: each[name] for name in names} for each in sizes]


def _staged(name: str, **settings: Any) -> Callable[[int], Any]:
    """For a config that gives a depth to each of four stages."""
    return lambda layers: _transformer(name, "", depths=[max(layers // 2, 1)] * 4, **settings)(layers)


ARCHITECTURES = {
    "bert": _text(_transformer("BertModel", **_TEXT)),
    "roberta": _text(_transformer("RobertaForMaskedLM", **_TEXT)),
    "distilbert": _text(
        _transformer("DistilBertModel", "n_layers", vocab_size=VOCABULARY, dim=32, n_heads=4, hidden_dim=48)
    ),
    "albert": _text(_transformer("AlbertModel", embedding_size=16, **_TEXT)),
    "electra": _text(_transformer("ElectraForTokenClassification", embedding_size=16, **_TEXT)),
    "deberta-v2": _text(
        _transformer("DebertaV2Model", relative_attention=True, pos_att_type=["c2p", "p2c"], **_TEXT)
    ),
    "clip-text": _text(_transformer("CLIPTextModel", bos_token_id=1, eos_token_id=2, **_TEXT)),
    "t5": _text(
        _transformer(
            "T5ForConditionalGeneration",
            "num_layers",
            vocab_size=VOCABULARY,
            d_model=32,
            d_kv=8,
            d_ff=48,
            num_heads=4,
        ),
        **_TARGET,
    ),
    "bart": _text(_transformer("BartModel", "encoder_layers decoder_layers", **_TWO_SIDED), **_TARGET),
    "llama": _text(_transformer("LlamaForCausalLM", **_DECODER)),
    "llama-cached": _cached(_transformer("LlamaForCausalLM", **_DECODER)),
    "gpt2-cached": _cached(
        _transformer(
            "GPT2LMHeadModel",
            "n_layer",
            vocab_size=VOCABULARY,
            n_embd=32,
            n_head=4,
            bos_token_id=1,
            eos_token_id=2,
        ),
        heads=4,
    ),
    "mistral-cached": _cached(_transformer("MistralForCausalLM", **_DECODER)),
    "qwen3-cached": _cached(_transformer("Qwen3ForCausalLM", head_dim=8, **_DECODER)),
    "gemma2": _text(_transformer("Gemma2ForCausalLM", head_dim=8, **_DECODER)),
    "phi3": _text(_transformer("Phi3ForCausalLM", **_DECODER)),
    "gpt-neox": _text(_transformer("GPTNeoXForCausalLM", **_TEXT)),
    "opt": _text(
        _transformer(
            "OPTForCausalLM", vocab_size=VOCABULARY, hidden_size=32, num_attention_heads=4, ffn_dim=48
        )
    ),
    "bloom": _text(
        _transformer("BloomForCausalLM", "n_layer", vocab_size=VOCABULARY, hidden_size=32, n_head=4)
    ),
    "mixtral": _text(_transformer("MixtralForCausalLM", num_local_experts=4, **_DECODER)),
    "resnet": _vision(
        _staged("ResNetForImageClassification", embedding_size=8, hidden_sizes=[16, 16, 32, 32])
    ),
    "convnext": _vision(_staged("ConvNextModel", hidden_sizes=[8, 16, 16, 32])),
    "mobilenet-v2": _vision(_transformer("MobileNetV2Model", "", depth_multiplier=0.25)),
    "segformer": _vision(
        _staged("SegformerForSemanticSegmentation", hidden_sizes=[8, 16, 40, 32], decoder_hidden_size=16)
    ),
    "vit": _vision(
        _transformer("ViTModel", image_size=32, patch_size=8, **_WIDTHS), interpolate_pos_encoding=True
    ),
    "dinov2": _vision(
        _transformer("Dinov2Model", image_size=32, patch_size=8, hidden_size=32, num_attention_heads=4)
    ),
    "swin": _vision(
        _staged("SwinModel", embed_dim=8, num_heads=[1, 2, 2, 4], window_size=2, image_size=128),
        [{"batch": 3, "h": 256, "w": 192}, {"batch": 4, "h": 320, "w": 256}],
    ),
    "wav2vec2": _speech(_transformer("Wav2Vec2ForCTC", **_SPEECH)),
    "hubert": _speech(_transformer("HubertModel", **_SPEECH)),
    "whisper": Architecture(
        _transformer(
            "WhisperModel",
            "encoder_layers decoder_layers",
            num_mel_bins=16,
            max_source_positions=30,
            **_TWO_SIDED,
        ),
        {
            "input_features": "float32[batch, 16, 60]",
            **_TARGET,
            "decoder_attention_mask": "int64[batch, target]",
        },
        [{"batch": 3, "target": 5}, {"batch": 4, "target": 11}],
    ),
    "unet": Architecture(
        _diffuser(
            "UNet2DModel",
            "layers_per_block",
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            **_UNET,
        ),
        {"sample": "float32[batch, 3, h, w]", "timestep": "int64[batch]"},
        _only(_LATENT_SIZES, "batch", "h", "w"),
    ),
    "conditional-unet": Architecture(
        _diffuser(
            "UNet2DConditionModel",
            "layers_per_block",
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=24,
            attention_head_dim=4,
            **_UNET,
        ),
        {
            "sample": "float32[batch, 4, h, w]",
            "timestep": "int64[batch]",
            "encoder_hidden_states": "float32[batch, seq, 24]",
            "encoder_attention_mask": "int64[batch, seq]",
        },
        _LATENT_SIZES,
    ),
    "vae": Architecture(
        _diffuser(
            "AutoencoderKL",
            "layers_per_block",
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            **_UNET,
        ),
        {"sample": "float32[batch, 3, h, w]"},
        _only(_LATENT_SIZES, "batch", "h", "w"),
    ),
    "flux": Architecture(
        _diffuser(
            "FluxTransformer2DModel",
            "num_layers num_single_layers",
            in_channels=4,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=24,
            pooled_projection_dim=12,
            axes_dims_rope=(4, 4, 8),
        ),
        {
            "hidden_states": "float32[batch, patches, 4]",
            "encoder_hidden_states": "float32[batch, seq, 24]",
            "pooled_projections": "float32[batch, 12]",
            "timestep": "float32[batch]",
            "img_ids": "float32[patches, 3]",
            "txt_ids": "float32[seq, 3]",
        },
        [{"batch": 3, "patches": 16, "seq": 5}, {"batch": 4, "patches": 36, "seq": 9}],
    ),
}
