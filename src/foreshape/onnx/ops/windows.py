"""ONNX's attributes for a sliding window, shared by convolutions and pools."""

from collections.abc import Sequence

from foreshape.dims import Dim
from foreshape.errors import ShapeError
from foreshape.onnx.ops.arguments import Ints
from foreshape.rules.window import Window

SAME = ("SAME_UPPER", "SAME_LOWER")


def read_windows(
    kernel: Sequence[Dim], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[Window]:
    """Under SAME the padding depends on the input, and is left at 0 here."""
    rank = len(kernel)
    if auto_pad not in ("NOTSET", "", "VALID", *SAME):
        raise ShapeError(f"auto_pad cannot be {auto_pad!r}")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else (0,) * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise ShapeError(f"strides, dilations and pads do not fit a window of {rank} axes")
    if rank and min(strides + dilations) < 1:
        raise ShapeError("strides and dilations must be positive")
    return list(map(Window, kernel, strides, dilations, pads, pads[rank:]))
