"""The FLOPs of matrix products, convolutions, recurrent layers and attention."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from foreshape.analyses.cost.conventions import Outputs, added, attended, convolved, first_tensor, multiplied
from foreshape.analyses.cost.work import flops_of_map
from foreshape.analyses.schedule import Flops
from foreshape.dims import Dim, product
from foreshape.onnx.costs.tables import table
from foreshape.onnx.ops.arguments import Ints
from foreshape.rules.contraction import einsum_axes
from foreshape.types import Tensor

_Part = Callable[..., Flops]


def _given(inputs: Sequence[Any], position: int | None) -> Any:
    return inputs[position] if position is not None and position < len(inputs) else None


def _matmul(bias_at: int | None = None) -> _Part:
    def flops(*inputs: Any, results: Outputs, transA: int = 0, transBatchA: int = 0) -> Flops:
        shape = inputs[0].dims
        depth = shape[-1] if not transA or len(shape) < 2 else shape[0 if transBatchA else -2]
        return multiplied(results[0].count, depth, _given(inputs, bias_at))

    return flops


def _projections(x: Tensor, *_: Any, results: Outputs) -> Flops:
    """The query, the key and the value."""
    return added(*[multiplied(each.count, x.dims[-1]) for each in results[:3]])


def _gated_projection(x: Tensor, *_: Any, results: Outputs) -> Flops:
    return multiplied(2 * results[0].count, x.dims[-1])


def _einsum(*operands: Tensor, results: Outputs, equation: str) -> Flops:
    return flops_of_map(einsum_axes(equation, *[each.rank for each in operands]), operands, results)


def _convolution(weight_at: int = 1, bias_at: int | None = 2, is_transposed: bool = False) -> _Part:
    def flops(*inputs: Any, results: Outputs) -> Flops:
        narrow = inputs[0] if is_transposed else results[0]
        return convolved(narrow, inputs[weight_at], results[0], _given(inputs, bias_at))

    return flops


def _recurrent(x: Tensor, w: Tensor, r: Tensor, *_: Any) -> Flops:
    """Every step multiplies by the whole of both weights, for each direction."""
    steps = product(x.dims[:2])
    return Flops(2 * steps * (w.count + r.count), 2 * steps * product(r.dims[:2]))


def _linear_model(x: Tensor, *, coefficients: Sequence[float] = ()) -> Flops:
    return multiplied(product(x.dims[:-1]), len(coefficients))


def _length(cache: Tensor | None, axis: int = 2) -> Dim:
    return 0 if cache is None else cache.dims[axis]


def _over_keys(output: Tensor, heads: int, keys: Dim, key_size: Dim | None = None) -> Flops:
    """`output` is [batch, length, heads * size]."""
    size = output.dims[-1] // heads
    return attended(product(output.dims[:-1]) * heads, keys, size if key_size is None else key_size, size)


def _attention(q: Tensor, k: Tensor, *rest: Any, results: Outputs, q_num_heads: int = 0) -> Flops:
    output, keys = results[0], k.dims[-2] + _length(_given(rest, 2))
    if q.rank == 4:
        return attended(product(q.dims[:3]), keys, q.dims[3], output.dims[3])
    return _over_keys(output, q_num_heads, keys, q.dims[2] // q_num_heads)


def _projected_attention(past_at: int) -> _Part:
    def flops(*inputs: Any, results: Outputs, num_heads: int, qkv_hidden_sizes: Ints = ()) -> Flops:
        x, weights = inputs[:2]
        keys = x.dims[1] + _length(_given(inputs, past_at), 3)
        key_size = qkv_hidden_sizes[0] // num_heads if qkv_hidden_sizes else None
        projection = multiplied(product(x.dims[:2]) * weights.dims[1], x.dims[2], _given(inputs, 2))
        return added(projection, _over_keys(results[0], num_heads, keys, key_size))

    return flops


def _multi_head(*inputs: Any, results: Outputs, num_heads: int) -> Flops:
    q, k, past, filled = (_given(inputs, position) for position in (0, 1, 6, 8))
    source = q if k is None else k
    cached = _length(past) if filled is None else filled.item()
    key_size = None if k is None or k.rank == 5 else q.dims[2] // num_heads
    return _over_keys(results[0], num_heads, source.dims[2 if source.rank == 4 else 1] + cached, key_size)


def _grouped(*inputs: Any, results: Outputs, num_heads: int) -> Flops:
    """Where the total length is data, the cache that it returns is at least that long."""
    total = inputs[6].item() if inputs[6].value is not None else _length(first_tensor(results[1:]))
    return _over_keys(results[0], num_heads, total)


def _experts(*inputs: Any, k: int = 1) -> Flops:
    """Each token passes through the two or three matrices of `k` experts."""
    weights = filter(None, (_given(inputs, position) for position in (2, 4, 6)))
    return multiplied(k * product(inputs[0].dims[:-1]), sum(product(each.dims[1:]) for each in weights))


PRODUCTS: Final[dict[str, Any]] = table(
    {
        """MatMul MatMulInteger QLinearMatMul ms: FusedMatMul FusedMatMulActivation TransposeMatMul
        MatMulInteger16 QOrderedMatMul CDist MatMulPacked MatMulBnb4 MatMulFpQ4 MatMulBlockQuantizedFp4Weight
        MatMulBlockQuantizedFp8Weight""": _matmul(),
        "Gemm ms: FusedGemm GemmFloat8 GemmFastGelu": _matmul(2),
        "GroupedMatMul": _matmul(3),
        "ms: DynamicQuantizeMatMul": _matmul(4),
        "ms: MatMulNBits": _matmul(5),
        "ms: MatMulIntegerToFloat QGemm": _matmul(6),
        "ms: MatMulNBitsQkv": _projections,
        "ms: MatMulNBitsMlp": _gated_projection,
        "Einsum": _einsum,
        "Conv CausalConvWithState ms: FusedConv NhwcConv NhwcFusedConv CausalConvWithState": _convolution(),
        "nchwc: Conv nhwc: Conv": _convolution(),
        "ConvInteger": _convolution(bias_at=None),
        "DeformConv": _convolution(bias_at=3),
        "QLinearConv ms: QLinearConv nhwc: QLinearConv": _convolution(3, 8),
        "ConvTranspose nhwc: ConvTranspose": _convolution(is_transposed=True),
        "ms: ConvTransposeWithDynamicPads": _convolution(bias_at=3, is_transposed=True),
        "nhwc: QLinearConvTranspose": _convolution(3, 8, is_transposed=True),
        "RNN GRU LSTM ms: DynamicQuantizeLSTM": _recurrent,
        "ml: LinearRegressor LinearClassifier": _linear_model,
        "Attention preview: FlexAttention": _attention,
        "ms: Attention": _projected_attention(4),
        "ms: QAttention": _projected_attention(8),
        "ms: MultiHeadAttention": _multi_head,
        "ms: GroupQueryAttention": _grouped,
        "ms: MoE": _experts,
    }
)
