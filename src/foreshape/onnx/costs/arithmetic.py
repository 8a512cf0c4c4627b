"""The arithmetic of the operators that multiply no matrices."""

from typing import Any, Final

from foreshape.analyses.cost.conventions import (
    FREE,
    IRREGULAR,
    NORMALIZING,
    Outputs,
    count_of,
    normalizing,
    per_input,
    per_output,
)
from foreshape.analyses.schedule import Flops
from foreshape.dims import product
from foreshape.onnx.costs.tables import table
from foreshape.onnx.ops.arguments import Ints


def _variadic(*inputs: Any, results: Outputs) -> Flops:
    return Flops(other=(len(inputs) - 1) * count_of(results))


def _pooled(*_: Any, results: Outputs, kernel_shape: Ints) -> Flops:
    return Flops(other=count_of(results) * product(kernel_shape))


def _scattered(_: Any, __: Any, updates: Any, *, reduction: str = "none") -> Flops:
    return FREE if reduction == "none" else per_input(updates)


def _normalized_sum(*_: Any, results: Outputs) -> Flops:
    return Flops(other=(NORMALIZING + 1) * count_of(results))


FLOPS: Final[dict[str, Any]] = table(
    {
        """Shape Size Constant ConstantOfShape Range EyeLike Identity Cast CastLike BitCast Reshape Squeeze
        Unsqueeze Flatten Transpose Expand Tile Concat Split Pad DepthToSpace SpaceToDepth Slice Gather
        GatherElements GatherND OneHot ReverseSequence Trilu Compress TensorScatter CenterCropPad Crop
        MaxUnpool Pack Unpack SequenceEmpty SequenceConstruct SequenceInsert SequenceErase SequenceAt
        SequenceLength ConcatFromSequence SplitToSequence Optional OptionalHasElement OptionalGetElement
        MemcpyFromHost MemcpyToHost ms: ExpandDims GatherND Pad Range Trilu UnfoldTensor TorchEmbedding
        RemovePadding RestorePadding RelativePositionBias GatherPacked ml: ArrayFeatureExtractor
        FeatureVectorizer DictVectorizer CastMap ZipMap LabelEncoder CategoryMapper OneHotEncoder nchwc:
        ReorderInput ReorderOutput nhwc: DepthToSpace SpaceToDepth MaxUnpool""": FREE,
        """Acos Acosh Asin Asinh Atan Atanh BitwiseNot Celu Cos Cosh Elu Erf Exp Expm1 Gelu HardSigmoid
        HardSwish LeakyRelu Log Log1p Mish Selu Shrink Sigmoid Sin Sinh Softplus Softsign Swish Tan Tanh
        ThresholdedRelu Abs Ceil Floor Neg Not Reciprocal Relu Round Sign Sqrt Add Sub Mul Div And Or Xor
        BitShift BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual IsNaN IsInf Mod
        Pow PRelu Where Clip Dropout GeGLU SwiGLU CumSum CumProd LogCumSumExp RandomNormal RandomUniform
        RandomNormalLike RandomUniformLike Bernoulli QuantizeLinear DequantizeLinear DynamicQuantizeLinear
        DequantizePacked RotaryEmbedding Resize Upsample GridSample AffineGrid BlackmanWindow HammingWindow
        HannWindow MelWeightMatrix Affine ImageScaler ParametricSoftplus Scale ScaledTanh ms: Gelu QuickGelu
        ScaledSiLU QLinearLeakyRelu QLinearSigmoid QOrderedGelu BiasGelu FastGelu BiasAdd BiasSplitGelu SwiGLU
        GatedAdd BiasDropout BitmaskDropout BitmaskBiasDropout ComplexMul ComplexMulConj QuantizeLinear
        DequantizeLinear QuantizeWithOrder DequantizeWithOrder QLinearAdd QLinearMul MulInteger QLinearWhere
        QLinearConcat GatherBlockQuantized RotaryEmbedding MRotaryEmbedding GemmaRotaryEmbedding GridSample
        CropAndResize AllReduce ml: Binarizer Imputer Scaler nchwc: Upsample nhwc: GridSample
        Resize""": per_output,
        """ReduceSum ReduceProd ReduceMin ReduceMax ReduceMean ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
        ReduceSumSquare ArgMax ArgMin Hardmax GlobalAveragePool GlobalMaxPool GlobalLpPool NonZero Col2Im
        NegativeLogLikelihoodLoss ms: QLinearGlobalAveragePool QLinearReduceMean ReduceSumInteger IsAllFinite
        nchwc: GlobalAveragePool GlobalMaxPool nhwc: GlobalAveragePool GlobalMaxPool
        GlobalLpPool""": per_input,
        """Softmax LogSoftmax LpNormalization BatchNormalization InstanceNormalization GroupNormalization
        LayerNormalization RMSNormalization SimplifiedLayerNormalization LRN MeanVarianceNormalization
        SoftmaxCrossEntropyLoss ms: BiasSoftmax QLinearSoftmax GroupNorm QOrderedLayerNormalization
        BranchwiseRMSNorm GatedRMSNorm RMSNormRotary ml: Normalizer nhwc: BatchNormalization
        InstanceNormalization LRN""": normalizing,
        """ms: SkipLayerNormalization SkipSimplifiedLayerNormalization SkipGroupNorm EmbedLayerNormalization
        QEmbedLayerNormalization""": _normalized_sum,
        """MaxPool AveragePool LpPool ms: NhwcMaxPool MaxpoolWithMask QLinearAveragePool nchwc: MaxPool
        AveragePool nhwc: MaxPool AveragePool LpPool QLinearAveragePool""": _pooled,
        "Sum Min Max Mean": _variadic,
        "Scatter ScatterElements ScatterND": _scattered,
        """TopK Unique NonMaxSuppression Multinomial Det DFT STFT RoiAlign MaxRoiPool ImageDecoder
        StringConcat RegexFullMatch StringNormalizer StringSplit TfIdfVectorizer ms: Unique Inverse Rfft Irfft
        Tokenizer MurmurHash3 DynamicTimeWarping ml: TreeEnsemble TreeEnsembleRegressor TreeEnsembleClassifier
        training: Adagrad Momentum Adam""": IRREGULAR,
    }
)
