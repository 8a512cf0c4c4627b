"""Recurrent layers."""

from collections.abc import Sequence
from typing import Any

from foreshape.dims import unify
from foreshape.errors import ShapeError
from foreshape.rules.matching import matched
from foreshape.torch.ops.arguments import aten, require_float, require_positive, same_dtype
from foreshape.torch.ops.views import transpose
from foreshape.types import Tensor


@aten("lstm.input gru.input rnn_tanh.input rnn_relu.input", random=True)
def layers(
    x: Tensor, given: Any, weights: Sequence[Tensor], _: bool, depth: int, __: float, ___: bool,
    both_ways: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The last layer's state at every step, then each layer's last states. An LSTM has two of those."""
    states = [given] if type(given) is Tensor else given
    directions = 2 if both_ways else 1
    if not states or len(weights) < 2:
        raise ShapeError("there must be a state and weights")
    steps, batch, width = (transpose(x, 0, 1) if batch_first else x).of_rank(3)
    require_positive([steps], "a sequence must have a step")
    unify(width, weights[0].of_rank(2, "the weight")[1], "the input's width differs from the weight's")
    hidden, dtype = weights[1].of_rank(2, "the weight")[1], require_float(same_dtype(x, *states, *weights))
    widths = [hidden, *[each.of_rank(3, "a state")[2] for each in states[1:]]]
    last = [matched(each, (depth * directions, batch, size), "a state") for each, size in zip(states, widths)]
    every = Tensor(dtype, (steps, batch, directions * hidden))
    return (transpose(every, 0, 1) if batch_first else every, *[Tensor(dtype, shape) for shape in last])
