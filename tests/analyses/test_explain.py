"""The chain behind each size, and the node at which an unknown was lost."""

import pytest
from support.fuzzing import random_model
from support.verified import parse

import foreshape as fs
from foreshape.dims import symbols_of

MODEL = parse("""(float[batch, 3, n] x, float[8, 3, 4] w, float[batch, 8, past] cache) => (float[] y)
<int64[3] target = {0, 2, -1}> {
    ["conv"] strided = Conv<strides = [2]>(x, w)
    ["relu"] active = Relu(strided)
    ["join"] joined = Concat<axis = 2>(cache, active)
    ["turn"] turned = Transpose<perm = [0, 2, 1]>(joined)
    ["fold"] y = Reshape(turned, target)
}""")


def chains(explanation):
    return [
        [step.node.name if step.node else step.place.tensor for step in axis] for axis in explanation.axes
    ]


def test_a_chain_skips_the_nodes_that_only_pass_a_size_on():
    result = fs.infer(MODEL)
    batch, length, channels = chains(result.explain("turned"))
    assert length[:2] == ["join", "conv"] and sorted(length[2:]) == ["cache", "x"]
    assert batch in (["x"], ["cache"]) and channels in (["w"], ["cache"])
    assert chains(result.explain("strided"))[1] == ["w"]
    assert chains(result.explain("y"))[1] == ["target"]


def test_bound_sizes_show_the_formula_and_its_number():
    explanation = fs.infer(MODEL, dims={"n": 20, "past": 5}).explain("joined")
    assert 'n // 2 - 1 = 9: axis 2 of "strided", from node "conv" (Conv)' in str(explanation)
    assert explanation.axes[2][0].number == 14


@pytest.mark.parametrize(
    ("text", "lost_at", "words"),
    [
        ('(float[n] x) => (int64[] y) { ["z"] a = NonZero(x) y = Neg(a) }', "z", "nonzero0 <= n"),
        ('(float[n] x) => (float[] y) { ["odd"] a = local.Odd(x) y = Neg(a) }', "odd", "--plugin"),
        ("(float[] x) => (float[] y) { y = Neg(x) }", None, "--input"),
        ('(int64[1] s) => (float[] y) { ["fill"] y = ConstantOfShape(s) }', None, "as a constant"),
        ('(int64[1] s = {3}) => (float[] y) { ["fill"] y = ConstantOfShape(s) }', None, "--freeze"),
        (
            """(float[n] x) => (float[] y) {
                s = Shape(x) f = Cast<to = 1>(s) e = Exp(f)
                ["cast"] i = Cast<to = 7>(e) y = ConstantOfShape(i)
            }""",
            "cast",
            "--dim",
        ),
    ],
)
def test_an_unknown_names_where_it_was_lost_and_what_to_supply(text, lost_at, words):
    explanation = fs.infer(parse(text)).explain("y")
    assert [loss.node and loss.node.name for loss in explanation.losses] == [lost_at]
    assert words in str(explanation)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(KeyError, match="did you mean 'joined'"):
        fs.infer(MODEL).explain("joind")


def test_every_chain_reaches_the_inputs_that_its_formula_names():
    for seed in range(120):
        result = fs.infer(random_model(seed), strict=False)
        for name in result.inference.graph.producers:
            explanation = result.explain(name)
            assert bool(explanation.losses) is not explanation.type.is_exact, (seed, name)
            for size, steps in zip(explanation.type.sizes(), explanation.axes):
                starts = {each for step in steps if not step.node for each in symbols_of(step.size)}
                assert {each for each in symbols_of(size) if each.kind == "size"} <= starts, (seed, name)
