"""Which operators are views, which inputs they read, and where. It follows onnxruntime's CUDA kernels."""

from typing import Any, Final

from foreshape.analyses.cost.conventions import Outputs
from foreshape.analyses.schedule import HOST, Traits
from foreshape.analyses.schedule.traits import SIZED_BY_DATA
from foreshape.onnx.costs.tables import table
from foreshape.types import Tensor

_FIRST: Final = {0: 0}


def _if_same_dtype(x: Tensor, *_: Any, results: Outputs) -> dict[int, int]:
    return _FIRST if results[0] is not None and results[0].dtype == x.dtype else {}


def _unless_training(x: Tensor, ratio: Any = None, training: Tensor | None = None) -> dict[int, int]:
    return _FIRST if training is None or training.value == (0,) else {}


_ALIASES: Final[dict[str, Any]] = table(
    {
        """Identity Reshape Squeeze Unsqueeze Flatten BitCast Optional OptionalGetElement ms:
        ExpandDims""": _FIRST,
        "Cast CastLike": _if_same_dtype,
        "Dropout": _unless_training,
    }
)
_UNREAD: Final = table(
    {
        "Shape Size EyeLike RandomNormalLike RandomUniformLike SequenceLength OptionalHasElement": (0,),
        "CastLike": (1,),
    }
)
_PICKING: Final = table(
    {
        "Slice Gather GatherElements GatherND Compress SequenceAt": (0,),
        "ms: GatherND GatherBlockQuantized TorchEmbedding": (0,),
    }
)
_HOST_INPUTS: Final = table(
    {
        "ConstantOfShape If BlackmanWindow HammingWindow HannWindow": (0,),
        """Reshape Squeeze Unsqueeze Expand Tile Split TopK Upsample CumSum CumProd Trilu AffineGrid
        CenterCropPad Unpack SequenceAt SequenceErase SplitToSequence ReduceSum ReduceProd ReduceMin ReduceMax
        ReduceMean ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare OneHot ms: ExpandDims
        Trilu""": (1,),
        "SequenceInsert MaxUnpool": (2,),
        "Loop": (0, 1),
        "Dropout Col2Im DFT ms: Pad": (1, 2),
        "STFT": (1, 3),
        "Range ms: Range": (0, 1, 2),
        "Pad Resize": (1, 2, 3),
        "Slice": (1, 2, 3, 4),
        "NonMaxSuppression": (2, 3, 4),
        "MelWeightMatrix": (0, 1, 2, 3, 4),
        "RNN GRU LSTM": (4,),
        "ms: Attention GroupQueryAttention": (6,),
        "ms: MultiHeadAttention": (8,),
        "ms: BiasDropout BitmaskBiasDropout": (3, 4),
    }
)
_DEVICES: Final = table({"Shape Size SequenceLength OptionalHasElement MemcpyToHost": HOST})
_STREAMS: Final = table({"ms: AllReduce": "collective"})
_SYNCS: Final = table({"NonZero Compress Unique NonMaxSuppression ms: Unique RemovePadding": SIZED_BY_DATA})


def traits_of(name: str, is_listed: bool) -> Traits:
    """Of an operator that is listed nowhere, only its rule can tell whether the host must wait for it."""
    return Traits(
        aliases=_ALIASES.get(name),
        device=HOST if name.startswith("ai.onnx.ml::") else _DEVICES.get(name),
        stream=_STREAMS.get(name),
        host_inputs=_HOST_INPUTS.get(name),
        unread=_UNREAD.get(name),
        picked=_PICKING.get(name),
        sync=_SYNCS.get(name, "" if is_listed else None),
    )
