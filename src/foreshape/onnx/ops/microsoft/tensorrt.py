"""The plugins of TensorRT that onnxruntime knows, in the default domain."""

from foreshape.registry import op
from foreshape.types import Tensor


@op("EfficientNMS_TRT")
def efficient_nms(
    boxes: Tensor, scores: Tensor, anchors: Tensor | None = None, *, max_output_boxes: int
) -> list[Tensor]:
    """How many boxes survive, then their corners, scores and classes, each padded to the limit."""
    kept = scores.of_rank(3, "the scores")[0], max_output_boxes
    return [
        Tensor("int32", (kept[0], 1)),
        Tensor(boxes.dtype, (*kept, 4)),
        Tensor(boxes.dtype, kept),
        Tensor("int32", kept),
    ]


@op("MultilevelCropAndResize_TRT", "PyramidROIAlign_TRT")
def pyramid_crops(boxes: Tensor, finest: Tensor, *_: Tensor, pooled_size: int) -> Tensor:
    batch, count, _corners = boxes.of_rank(3, "the boxes")
    return Tensor(
        boxes.dtype, (batch, count, finest.of_rank(4, "a feature map")[1], pooled_size, pooled_size)
    )


@op("DisentangledAttention_TRT")
def disentangled_attention(scores: Tensor, *_: Tensor) -> Tensor:
    return scores.bare
