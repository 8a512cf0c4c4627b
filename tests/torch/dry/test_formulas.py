"""Ordinary code keeps its formulas, with few guards, and they hold against real runs."""

import numbers

import pytest
import torch
from support.modules import described
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import foreshape as fs
from foreshape.dims import substitute, substitute_in
from foreshape.torch import dry_run

pytestmark = pytest.mark.filterwarnings("ignore")

CELL = nn.LSTMCell(8, 3)


def _by_kind(x):
    size = x.shape[1]
    kinds = [(size, int), (size, numbers.Integral), (size / 2, float), (size > 1, bool), (size, float)]
    return [x[:, :1] if isinstance(*each) else x for each in kinds]


def _cell_gradient(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(CELL(x[:, 0])[0].sum(), x)


def _grid(x):
    return torch.affine_grid_generator(x.new_zeros(x.shape[0], 2, 3), [x.shape[0], 1, *x.shape[1:]], False)


@pytest.mark.parametrize(("code", "guards"), [
    (_by_kind, []),
    (nn.GRU(8, 3, batch_first=True), []),
    (nn.RNN(8, 3, 2, bidirectional=True), []),
    (_cell_gradient, []),
    (_grid, []),
    (lambda x: pad_sequence([x[0, 1:], x[0]]), []),
    (lambda x: pad_sequence([x[0, 1:], x[0]], True, padding_side="left"), []),
    (lambda x: torch.linspace(0, 1, steps=x.shape[1], dtype=torch.float64), []),
    (lambda x: [x / torch.tensor(x.shape[1]), torch.tensor(x.shape), x.new_tensor([x.shape[0], 0.5])], []),
    (lambda x: [functional.avg_pool2d(x, x.shape[1:]), functional.max_pool1d(x.mT, x.shape[1])], []),
    (torch.autocast("cpu")(_grid), []),
    (lambda x: x.chunk(2, 1), ["n >= 2"]),
    (lambda x: x.unbind(0), ["b == 2"]),
])  # fmt: skip
def test_formulas_hold_at_other_sizes(code, guards):
    result = fs.infer(code, inputs=["float32[b, n, 8]"])
    assert [str(each.condition) for each in result.guards] == guards
    for sizes in ({"b": 2, "n": 7}, {"b": 1, "n": 12}, {"b": 3, "n": 1}):
        is_inside = all(substitute_in(each.condition, sizes) for each in result.guards)
        outputs = (result if is_inside else result.bind(sizes)).outputs
        found = [(each.dtype, [substitute(size, sizes) for size in each.shape]) for each in outputs]
        real = described(code(torch.rand(sizes["b"], sizes["n"], 8)))
        assert found == [(dtype, list(shape)) for dtype, shape in real]


def test_symbolic_numbers_are_left_as_they_were():
    fs.infer(_by_kind, inputs=["float32[b, n, 8]"])
    assert "__class__" not in vars(torch.SymInt)


@pytest.mark.parametrize(("code", "inputs"), [
    (lambda x: functional.pixel_unshuffle(x, 2), [("n", 1, 4, 4)]),
    (torch.addmv, [(1,), (3, "n"), ("n",)]),
    (functional.conv1d, [(2, "n", 4), (3, "n", 2)]),
])  # fmt: skip
def test_kernels_with_another_shape_when_empty(code, inputs):
    result = fs.infer(code, inputs=[fs.Tensor("float32", shape) for shape in inputs])
    for n in (0, 2):
        real = code(*[torch.rand([n if size == "n" else size for size in shape]) for shape in inputs]).shape
        assert result.bind(n=n).outputs[0].shape == real
        if all(substitute_in(each.condition, {"n": n}) for each in result.assumptions):
            assert tuple(substitute(size, {"n": n}) for size in result.outputs[0].shape) == real


@pytest.mark.parametrize("view", [
    lambda x: x,
    lambda x: x[1:, 2].add_(1).t_(),
    lambda x: x.chunk(2, 1)[1].diagonal(1),
    lambda x: x[1].view(torch.float16)[1:].clone()[2:],
])  # fmt: skip
def test_a_view_knows_where_it_begins(view):
    with dry_run():
        offset = view(torch.ones(3, 4, 5)).storage_offset()
    assert offset == view(torch.ones(3, 4, 5)).storage_offset()


def test_old_names_of_types_hold_the_device():
    with dry_run():
        x = torch.ones(2).type("torch.cuda.HalfTensor")
        assert (x.dtype, x.is_cuda, x.type()) == (torch.float16, True, "torch.cuda.HalfTensor")
        assert torch.ones(2).type(torch.cuda.LongTensor).type() == "torch.cuda.LongTensor"
        assert x.type("torch.FloatTensor").type() == "torch.FloatTensor"
