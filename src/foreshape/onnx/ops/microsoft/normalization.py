"""Normalisations fused with a residual sum, a gate or a rotation."""

from foreshape.dims import product
from foreshape.errors import ShapeError
from foreshape.onnx.ops.microsoft.binding import contrib, require_per_column, width, with_width
from foreshape.rules.matching import matched, quotient
from foreshape.types import Tensor


@contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", optional_outputs=True)
def skip_layer_normalization(x: Tensor, skip: Tensor, gamma: Tensor, *offsets: Tensor | None) -> list[Tensor]:
    """The result, the mean, the inverse deviation, and the sum. `skip` is repeated over the batch."""
    if x.shape is not None and x.rank not in (2, 3):
        raise ShapeError(f"the input must have two or three axes, and is {x}")
    if x.shape is not None and skip.shape is not None and skip.shape != x.shape:
        matched(skip, (*skip.shape[:-2], *x.shape[-2:]), "skip")
    require_per_column(x, gamma=gamma)
    for offset in offsets:
        require_per_column(x, bias=offset)
    statistic = with_width(x.with_dtype("float32"), 1)
    return [x.bare, statistic, statistic, x.bare]


@contrib("GroupNorm", "SkipGroupNorm", optional_outputs=True)
def group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, *_: Tensor | None, groups: int, channels_last: int = 1
) -> tuple[Tensor, Tensor]:
    if x.shape is not None:
        channels = x.of_rank(4)[-1 if channels_last else 1]
        quotient(channels, groups, "the groups must divide the channels")
        matched(gamma, (channels,), "gamma")
        matched(beta, (channels,), "beta")
    return x.bare, x.bare


@contrib("BranchwiseRMSNorm", "QOrderedLayerNormalization")
def normalized(x: Tensor, *_: Tensor | None) -> Tensor:
    return x.bare


@contrib("GatedRMSNorm")
def gated_rms_norm(x: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
    if x.shape is not None and scale.shape is not None and isinstance(group := width(scale), int):
        quotient(width(x), group, "the length of the scale must divide the width")
    return Tensor(x.dtype, gate.shape if x.shape is None else matched(gate, x.shape, "the gate"))


@contrib("RMSNormRotary", optional_outputs=True)
def rms_norm_rotary(
    x: Tensor, *_: Tensor | None, input_width: int = 0, flatten_batch: int = 0, output_fp16: int = 0
) -> tuple[Tensor, Tensor]:
    batch, length, heads, stride = x.of_rank(4)
    size = input_width or stride
    tokens = (1, product((batch, length))) if flatten_batch else (batch, length)
    return (
        Tensor("float16" if output_fp16 else "bfloat16", (*tokens, heads * size)),
        Tensor("float32", (batch, length, heads, size)),
    )
