"""How fused operators shard: attention, and those that onnxruntime's optimisers write."""

from collections.abc import Sequence
from typing import Any, Final

from foreshape.analyses.sharding.parts import EITHER
from foreshape.axes import Axis, AxisMap, Term
from foreshape.dims import Dim
from foreshape.rules import axis_maps as maps
from foreshape.rules.axis_maps import Results
from foreshape.types import Shape, Tensor

_WHOLE: Final = frozenset(["rows", "columns", "sharing", "width", "value width", "block"])


class _Heads:
    """The terms of an attention whose heads may lie side by side along the last axis."""

    def __init__(self, query: Tensor, heads: Dim, shared_heads: Dim) -> None:
        self._is_flat = query.rank == 3
        found = maps.head_axes(heads, shared_heads)
        assert found is not None, "the rule has checked that they divide"
        self.own, self.shared, factors = found
        self._factors = factors or (("heads", heads),)
        self.scores: Term = ("batch", self.own, "rows", "columns")
        self.cache: Term = ("batch", self.shared, "rows", "columns")

    def term(self, heads: Axis, width: str = "width") -> Term:
        if not self._is_flat:
            return "batch", heads, "rows", "columns"
        return "batch", "rows", (*(heads if isinstance(heads, tuple) else [heads]), width)

    def axes(self, others: Sequence[tuple[Tensor | None, Term | None]], results: Results) -> AxisMap:
        """`others` follow the query, the key and the value. A term of None is that of a whole tensor."""
        inputs = [self.term(self.own), self.term(self.shared), self.term(self.shared, "value width")]
        inputs += [("columns",) * each.rank if term is None else term for each, term in others if each]
        outputs = (self.term(self.own, "value width"), self.cache, self.cache, self.scores)
        return AxisMap(tuple(inputs), outputs[: len(results)], whole=_WHOLE, factors=self._factors)

    def masking(self, mask: Tensor | None) -> tuple[Tensor | None, Term | None]:
        return mask, maps.stretched(self.scores, mask) if mask else None


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None,
    past_key: Tensor | None = None, past_value: Tensor | None = None, lengths: Tensor | None = None, *,
    q_num_heads: int = 0, kv_num_heads: int = 0, results: Results,
) -> AxisMap:  # fmt: skip
    heads = _Heads(q, *((q_num_heads, kv_num_heads) if q.rank == 3 else (q.dims[1], k.dims[1])))
    others = [heads.masking(mask), (past_key, heads.cache), (past_value, heads.cache), (lengths, ("batch",))]
    return heads.axes(others, results)


def _grouped_attention(
    q: Tensor, k: Tensor | None, v: Tensor | None, past_key: Tensor | None, past_value: Tensor | None,
    lengths: Tensor, total: Tensor, cos: Tensor | None = None, sin: Tensor | None = None,
    *rest: Tensor | None, num_heads: int, kv_num_heads: int, results: Results,
) -> AxisMap | None:  # fmt: skip
    """A packed query has its heads in three unequal blocks, so only its batch can be split."""
    if any(rest) or lengths.rank == 0:
        return None
    heads = _Heads(q, num_heads, kv_num_heads)
    batched = ("batch", *["columns"] * (lengths.rank - 1))
    caches = [(past_key, heads.cache), (past_value, heads.cache)]
    found = heads.axes([*caches, (lengths, batched), (total, None), (cos, None), (sin, None)], results)
    if k is not None and v is not None:
        return found
    return found._replace(inputs=(("batch", "rows", "columns"), *found.inputs[3:]), whole=_WHOLE | {"heads"})


def _multi_head_attention(
    q: Tensor, k: Tensor | None = None, v: Tensor | None = None, bias: Tensor | None = None,
    padding: Tensor | None = None, mask: Tensor | None = None,
    past_key: Tensor | None = None, past_value: Tensor | None = None, *rest: Tensor | None,
    num_heads: int, results: Results,
) -> AxisMap | None:  # fmt: skip
    if not (k and v and q.rank == k.rank == v.rank == 3) or any(rest) or (padding and padding.rank != 2):
        return None
    if bias and v.dims[2] != q.dims[2]:
        return None
    heads = _Heads(q, num_heads, num_heads)
    others = [(bias, (("block", "heads", "width"),)), (padding, ("batch", "columns")), heads.masking(mask)]
    return heads.axes([*others, (past_key, heads.cache), (past_value, heads.cache)], results)


def _head_counts(*names: str) -> Any:
    """The attributes that count heads shrink as the result's width does."""

    def local(*_: Any, results: Results, pieces: Sequence[Shape], **attributes: Any) -> dict[str, Any]:
        whole, piece = results[0].dims, pieces[0]
        if len(whole) != 3:
            return {}
        return {name: max(attributes[name] * piece[2] // whole[2], 1) for name in names}

    return local


def _rotary(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, num_heads: int = 0
) -> AxisMap:
    term: Term = (
        ("batch", "heads", "length", "columns") if x.rank == 4 else ("batch", "length", ("heads", "width"))
    )
    table = ("rows", "columns") if positions else ("batch", "length", "columns")
    inputs = (term, table, table, *[("batch", "length")] * bool(positions))
    return AxisMap(inputs, (term,), whole=_WHOLE, factors=(("heads", num_heads),) * (x.rank == 3))


def _skip_norm(x: Tensor, *others: Tensor | None, results: Results) -> AxisMap | None:
    shaped = all(each.rank == x.rank for each in results)
    return maps.aligned([x, *others], results, [-1]) if shaped else None


def _fused_matmul(
    a: Tensor, b: Tensor, *, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0
) -> AxisMap | None:
    return None if transBatchA or transBatchB else maps.matrix_product(a, b, transposed=(transA, transB))


def _packed_matmul(
    a: Tensor, b: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None,
    bias: Tensor | None = None, *, K: int, block_size: int,
) -> AxisMap | None:  # fmt: skip
    """The weight is [columns, blocks, bytes]. Zero points may share a byte between blocks."""
    if groups or b.rank != 3:
        return None
    rows = tuple(range(a.rank - 1))
    by_block: Term = ("n", "k") if scales.rank == 2 else (("n", "k"),)
    points: Term = ("n", "columns") if zeros and zeros.rank == 2 else (("n", "sharing"),)
    inputs = [
        (*rows, ("k", "block")),
        ("n", "k", "columns"),
        by_block,
        *[points] * bool(zeros),
        *[("n",)] * bool(bias),
    ]
    whole = _WHOLE | {"k"} if zeros or K % block_size else _WHOLE
    return AxisMap(tuple(inputs), ((*rows, "n"),), whole=whole)


def _packed_linear(*inputs: Tensor | None) -> list[tuple[int, ...]]:
    has_bias = len(inputs) > 5 and inputs[5] is not None
    return [(0, sum(map(bool, inputs)) - 1) if has_bias else (0,)]


def _packed_piece(a: Tensor, *_: Any, pieces: Sequence[Shape]) -> dict[str, Any]:
    return {"K": a.dims[-1], "N": pieces[0][-1]}


def _contrib(names: str) -> str:
    return " ".join(f"com.microsoft::{name}" for name in names.split())


ROWS: Final = [
    ("Attention", _attention, (), _head_counts("q_num_heads", "kv_num_heads")),
    ("RotaryEmbedding", _rotary, (), _head_counts("num_heads")),
    (_contrib("GroupQueryAttention"), _grouped_attention, (), _head_counts("num_heads", "kv_num_heads")),
    (_contrib("MultiHeadAttention"), _multi_head_attention, (), _head_counts("num_heads")),
    (_contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"), _skip_norm),
    (_contrib("Gelu QuickGelu BiasGelu FastGelu"), maps.elementwise),
    (_contrib("FusedMatMul"), _fused_matmul, EITHER),
    (_contrib("MatMulNBits"), _packed_matmul, _packed_linear, _packed_piece),
]
