"""The FLOPs of matrix products, convolutions, recurrent layers and attention, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from foreshape.analyses.cost.conventions import Outputs, added, attended, convolved, multiplied
from foreshape.analyses.cost.work import flops_of_map
from foreshape.analyses.schedule import Flops
from foreshape.dims import product
from foreshape.rules.contraction import einsum_axes
from foreshape.torch.costs.names import table
from foreshape.types import Tensor

_Part = Callable[..., Flops]


def _matmul(left: Tensor, *_: Any, results: Outputs) -> Flops:
    return multiplied(results[0].count, left.dims[-1])


def _added_matmul(term: Tensor, left: Tensor, *_: Any, results: Outputs) -> Flops:
    return multiplied(results[0].count, left.dims[-1], term)


def _summed_matmul(term: Tensor, left: Tensor, *_: Any, results: Outputs) -> Flops:
    return multiplied(results[0].count, left.dims[0] * left.dims[-1], term)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, results: Outputs) -> Flops:
    return multiplied(results[0].count, x.dims[-1], bias)


def _bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None, *, results: Outputs) -> Flops:
    return multiplied(results[0].count, (left.dims[-1] + 1) * right.dims[-1], bias)


def _grouped(left: Tensor, right: Tensor, *_: Any, results: Outputs) -> Flops:
    """Two factors of rank 2 part the contracted axis among the groups."""
    return multiplied(product(results[0].dims[left.rank == right.rank == 2 :]), left.dims[-1])


def _einsum(equation: str, operands: Sequence[Tensor], *, results: Outputs) -> Flops:
    return flops_of_map(einsum_axes(equation, *[each.rank for each in operands]), operands, results)


def _tensordot(left: Tensor, right: Tensor, axes: Sequence[int], *_: Any, results: Outputs) -> Flops:
    return multiplied(results[0].count, product(left.dims[axis] for axis in axes))


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any, results: Outputs) -> Flops:
    return convolved(x if rest[3] else results[0], weight, results[0], bias)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any, results: Outputs) -> Flops:
    return convolved(results[0], weight, results[0], bias)


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any, results: Outputs) -> Flops:
    return convolved(x, weight, results[0], bias)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Flops:
    """The gradients of the input and of the weight each cost what the convolution did."""
    is_transposed, wanted = rest[4], rest[-1]
    once = convolved(x if is_transposed else grad, weight, grad).products
    return Flops(once * sum(wanted[:2]), grad.count * wanted[2])


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, results: Outputs) -> Flops:
    return attended(product(results[0].dims[:-1]), key.dims[-2], query.dims[-1], value.dims[-1])


def _attention_backward(is_recomputing: bool) -> _Part:
    def flops(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Flops:
        once = _attention(query, key, value, results=[grad])
        scores = attended(product(grad.dims[:-1]), key.dims[-2], query.dims[-1], 0)
        return added(once, once, *[scores] * is_recomputing)

    return flops


def _stepped(x: Tensor, weights: Sequence[Tensor]) -> Flops:
    """Every step of every sequence multiplies by each matrix."""
    matrices = [each for each in weights if each.rank == 2]
    steps = product(x.dims[:-1])
    return Flops(2 * steps * sum(m.count for m in matrices), steps * sum(m.dims[0] for m in matrices))


def _recurrent(x: Tensor, *rest: Any) -> Flops:
    """The weights are the last list: a packed input brings one more argument before them."""
    return _stepped(x, [each for each in rest if type(each) is tuple][-1])


def _cell(x: Tensor, state: Any, input_weight: Tensor, state_weight: Tensor, *_: Any) -> Flops:
    return _stepped(x, (input_weight, state_weight))


def _layer(times: int) -> _Part:
    return lambda x, *weights: added(*[_stepped(x, weights[:2])] * times)


PRODUCTS: Final[dict[str, Any]] = table(
    {
        "mm bmm mv dot vdot matmul linalg_matmul inner _scaled_mm _int_mm cdist _cdist_forward": _matmul,
        "_euclidean_dist _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu": _matmul,
        "addmm _addmm_activation baddbmm addmv": _added_matmul,
        "addbmm": _summed_matmul,
        "linear": _linear,
        "bilinear": _bilinear,
        "_grouped_mm": _grouped,
        "einsum": _einsum,
        "tensordot": _tensordot,
        "convolution _convolution": _convolution,
        "conv{n}d": _forward,
        "conv_transpose{n}d": _transposed,
        "convolution_backward": _convolution_backward,
        """scaled_dot_product_attention _scaled_dot_product_attention_math _scaled_dot_product_flash_attention
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention
        _scaled_dot_product_cudnn_attention""": _attention,
        # As in FlopCounterMode, where the CPU's kernel counts as the math back end, which keeps the scores.
        "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward(is_recomputing=False),
        """_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_cudnn_attention_backward""": _attention_backward(is_recomputing=True),
        "lstm gru rnn_tanh rnn_relu": _recurrent,
        "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": _cell,
        "mkldnn_rnn_layer": _layer(1),
        "mkldnn_rnn_layer_backward": _layer(2),
    }
)
