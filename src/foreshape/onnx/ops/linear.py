"""Matrix products."""

from typing import Final

from foreshape.onnx.ops.arguments import common_dtype
from foreshape.registry import op
from foreshape.rules.contraction import einsum, matmul_shape
from foreshape.rules.elementwise import require_stretches
from foreshape.types import Tensor

_FIRST_GEMM_OF_ANY_RANK: Final = 29


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return Tensor(common_dtype(a, b), matmul_shape(a.dims, b.dims))


@op("Gemm", since=7)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int = 0, transB: int = 0, opset: int
) -> Tensor:
    if opset >= _FIRST_GEMM_OF_ANY_RANK:
        left = a.dims
    else:  # onnxruntime reads a vector as one row
        left = (1, *a.dims) if a.shape is not None and a.rank == 1 else a.of_rank(2, "A")
    right = b.of_rank(2, "B")
    shape = matmul_shape((*left[:-2], *left[:-3:-1]) if transA else left, right[::-1] if transB else right)
    if c is not None and c.shape is not None:
        require_stretches(c.shape, shape, "C")
    return Tensor(common_dtype(a, b), shape)


@op("Einsum")
def einsum_(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, *operands)
