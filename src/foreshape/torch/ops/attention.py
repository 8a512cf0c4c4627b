"""Scaled dot-product attention."""

from typing import Any

from foreshape.errors import ShapeError
from foreshape.rules.contraction import matmul_shape
from foreshape.rules.elementwise import require_stretches
from foreshape.rules.matching import quotient
from foreshape.rules.strides import laid, laid_like, packed, strides_of
from foreshape.rules.values import with_size
from foreshape.torch.ops.arguments import (
    aten,
    require_dtype,
    require_float,
    require_rank,
    same_dtype,
)
from foreshape.torch.ops.normalization import accumulator
from foreshape.types import Shape, Tensor


def _for_each_head(x: Tensor, query: Tensor) -> Shape:
    """The shape of keys or values, once each group's are repeated for its heads."""
    require_rank(x, 3)
    require_rank(query, 3)
    heads, groups = query.dims[-3], x.dims[-3]
    if heads != groups:
        quotient(heads, groups, "the key and value heads must divide the query's")
    return with_size(x.dims, x.rank - 3, heads)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> Tensor:
    for each in (query, key, value):
        require_rank(each, 2)
    keys, values = [_for_each_head(each, query) if grouped else each.dims for each in (key, value)]
    scores = matmul_shape(query.dims, (*keys[:-2], keys[-1], keys[-2]))
    if mask is not None:
        require_dtype(mask, [*dict.fromkeys(("bool", "float32", query.dtype))], "the mask")
        require_stretches(mask.dims, scores, "the mask")
    return Tensor(require_float(same_dtype(query, key, value)), matmul_shape(scores, values))


@aten("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    enable_gqa: bool,
) -> Tensor:
    """The fused kernels lay the result out like the query; where none applies, it is contiguous."""
    result = _attend(query, key, value, mask, enable_gqa)
    is_fused = (
        result.shape == query.shape
        and all(
            each.rank == 4 and each.dims[0] == query.dims[0] and strides_of(each)[-1] == 1
            for each in (query, key, value)
        )
        and (enable_gqa or key.dims[1] == value.dims[1] == query.dims[1])
        and (mask is None or mask.rank in (2, 4))
        and (not dropout or query.device is not None)
    )
    if causal and mask is not None and not is_fused:
        raise ShapeError("give a mask or is_causal, not both")
    return laid_like(result, (query,)) if is_fused else result


def _heads_inside(dtype: str, shape: Shape) -> Tensor:
    """[batch, heads, length, ...] that lies in memory as [batch, length, heads, ...]."""
    return laid(Tensor(dtype, shape), packed(shape, [*range(len(shape) - 1, 2, -1), 1, 2, 0]))


@aten("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, *_: Any, attn_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    require_rank(query, 4, 4, "the query")
    result = laid_like(_attend(query, key, value, attn_mask, grouped=True), (query,))
    return result, _heads_inside(accumulator(query.dtype), query.dims[:3])


@aten("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(_heads_inside(each.dtype, each.of_rank(4)) for each in (query, key, value))
