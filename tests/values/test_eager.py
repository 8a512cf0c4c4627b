"""Eager calls: the rules and checks of a graph, behind a cache."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import foreshape as fs
from foreshape.engine.caching import CAPACITY


def floats(*shape):
    return fs.Tensor("float32", shape)


def local_statistics():
    return fs.cache_statistics()["local"]


@pytest.mark.parametrize(("name", "inputs", "attributes", "expected"), [
    ("MatMul", [floats(8, 64), np.zeros((64, 3), np.float32)], {}, "float32[8, 3]"),
    ("Conv", ["float32[b, 3, h, 9]", floats(8, 3, 3, 3)], {"pads": [1, 1, 1, 1]}, "float32[b, 8, h, 9]"),
    ("Reshape", [floats(2, 6), np.array([-1, 4])], {}, "float32[3, 4]"),
    ("Reshape", [floats(2, 6), np.array([4, 0, 3], ">i8")[::2]], {}, "float32[4, 3]"),
    ("Range", [np.int64(0), np.int64(7), np.int64(2)], {}, "int64[4]"),
    ("Clip", [floats(2), None, floats()], {}, "float32[2]"),
    ("Split", [floats(6)], {"num_outputs": 2}, "(float32[3], float32[3])"),
    ("Squeeze", [floats(1, 2)], {"axes": [0], "opset": 11}, "float32[2]"),
    ("Dropout", [floats(2)], {"outputs": 2}, "(float32[2], bool[2])"),
    ("Identity", [np.array(["a", "bc"])], {}, "string[2]"),
])  # fmt: skip
def test_calls(name, inputs, attributes, expected):
    assert str(fs.infer_op(name, *inputs, **attributes)) == expected
    assert str(fs.prepare_op(name, **attributes)(*inputs)) == expected


@pytest.mark.parametrize(("name", "function"), [("Add", np.add), ("MatMul", np.matmul)])
def test_it_answers_and_refuses_as_numpy_does(name, function):
    generator, refused = random.Random(0), 0
    for _ in range(300):
        arrays = [np.zeros(generator.choices((0, 1, 2, 3), k=generator.randint(1, 3))) for _ in range(2)]
        try:
            expected = function(*arrays).shape
        except ValueError:
            refused += 1
            with pytest.raises(fs.ShapeError, match=name):
                fs.infer_op(name, *arrays)
        else:
            assert fs.infer_op(name, *arrays).shape == expected
    assert 0 < refused < 300


@pytest.mark.parametrize(("name", "inputs", "attributes", "message"), [
    ("Matmul", [], {}, "did you mean 'MatMul'"),
    ("Add", [floats(2), "int64[2]"], {}, "must share a dtype"),
    ("Add", [floats(2)], {}, "it has 1 inputs"),
    ("Add", [floats(2), 3], {}, "an input is a Tensor"),
    ("Concat", [floats(2)], {}, "'axis' is missing"),
    ("Concat", [floats(2)], {"axis": 0.0}, "must be of type INT"),
    ("Relu", [floats(2)], {"alpha": 1}, "no attribute 'alpha'"),
    ("Split", [floats(2)], {}, "outputs=N"),
])  # fmt: skip
def test_bad_calls(name, inputs, attributes, message):
    fs.infer_op("Concat", floats(2), axis=0)
    with pytest.raises(fs.ForeshapeError, match=message):
        fs.infer_op(name, *inputs, **attributes)


def test_undecided_checks_are_kept():
    matmul = fs.prepare_op("MatMul")
    for _ in range(2):
        assert [str(each.condition) for each in matmul.requirements("float32[2, k]", floats(8, 3))] == [
            "k == 8"
        ]
    assert str(fs.infer_op("Relu", "float32[k]")) == "float32[k]"


def test_each_call_gets_unknowns_of_its_own():
    first, second = (fs.infer_op("NonZero", floats(9)) for _ in range(2))
    assert first.shape[1] != second.shape[1]


def test_only_needed_values_are_part_of_the_key():
    fs.clear_caches()
    for start in range(3):
        fs.infer_op("Reshape", np.arange(start, start + 6), np.array([2, 3]))
        fs.infer_op("Reshape", fs.Tensor("int64", (6,), range(start, start + 6)), np.array([2, 3]))
    assert local_statistics()[:3] == (5, 1, 1)
    assert fs.infer_op("Reshape", np.arange(6), np.array([3, 2])).shape == (3, 2)
    fs.clear_caches()
    assert local_statistics() == (0, 0, 0, CAPACITY)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: ((x,),)])
def test_equal_numbers_of_different_types_are_different_keys(wrap):
    fs.op("acme::Spell")(lambda *, what: floats(len(repr(what).strip("(),"))))
    assert [fs.infer_op("acme::Spell", what=wrap(each)).shape for each in (1, 1.0, True)] == [
        (1,),
        (3,),
        (4,),
    ]


def test_a_prepared_operator_keeps_the_attributes_that_it_was_given():
    order = [1, 0]
    transpose = fs.prepare_op("Transpose", perm=order)
    order.reverse()
    assert transpose(floats(2, 3)).shape == (3, 2)
    assert fs.infer_op("Transpose", floats(2, 3), perm=order).shape == (2, 3)


def test_threads():
    def work(seed):
        generator = random.Random(seed)
        for _ in range(150):
            size = generator.randint(2, 200)
            assert fs.infer_op("Concat", floats(size), floats(seed), axis=0).shape == (size + seed,)
            assert fs.infer_op("Add", f"float32[n, {size}]", floats(size, 1)) is floats(size, size)
            assert str(fs.infer_op("Relu", f"float32[n, {size}]")) == f"float32[n, {size}]"
            if size < 5:
                fs.clear_caches()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)


def test_memory_stays_flat_and_what_is_in_use_stays_cached():
    relu, blocks = fs.prepare_op("Relu"), []
    fs.clear_caches()
    for turn in range(3):
        for size in range(turn * CAPACITY, (turn + 1) * CAPACITY):
            relu(floats(size, 2))
            relu(floats(7))
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert local_statistics() == (3 * CAPACITY - 1, 3 * CAPACITY + 1, CAPACITY, CAPACITY)
    assert blocks[2] - blocks[1] < CAPACITY / 10


def test_a_list_of_sizes_is_an_input():
    assert fs.infer_op("Reshape", floats(6, 4), [-1, 8]) == floats(3, 8)
    x = floats("n", 4)
    assert fs.infer_op("Expand", floats(4), x.shape) == x
    with pytest.raises(fs.UsageError, match="a list of sizes"):
        fs.infer_op("Concat", [x, x], axis=0)
