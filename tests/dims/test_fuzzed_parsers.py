"""Random text: the parsers refuse it clearly, or read what Python reads and can read their own print."""

import random
from math import isqrt

import pytest

from foreshape.dims import parse_conditions, parse_dim, substitute
from foreshape.errors import UsageError
from foreshape.types import parse_type

ROUNDS = 1500
LEAVES = ["a", "b", "a", "b", "0", "1", "2", "3", "7", "64", "`a`"]
FORMS = [
    *[f"({{}} {operator} {{}})" for operator in ("+", "+", "-", "*", "//", "%")],
    *["-{}", "{} ** 2", "min({}, {})", "max({}, {})", "isqrt({})"],
    *["({} if {} else {})", "({} if {} <= {} else {})"],
]
NOISE = [
    *"()[],`'\"\\#.:=<>!~@*/-_ \n\t\0é²ª\ud800",
    *["**64", "1e9", "9" * 40, "...", "if", "lambda", "None", "True", "min", "``", "`a b`", " and ", " or "],
]


def formula(chance, depth=3):
    if depth == 0 or chance.random() < 0.2:
        return chance.choice(LEAVES)
    form = chance.choice(FORMS)
    return form.format(*[formula(chance, depth - 1) for _ in range(form.count("{}"))])


def garbled(text, chance):
    for _ in range(chance.randrange(3)):
        at = chance.randrange(len(text) + 1)
        text = text[:at] + chance.choice(NOISE) + text[at + chance.randrange(2) :]
    return text


def test_a_formula_means_what_it_means_in_python(seed=0):
    chance, compared = random.Random(seed), 0
    for _ in range(ROUNDS):
        text, sizes = formula(chance), {"a": chance.randrange(9), "b": chance.randrange(9)}
        try:
            expected, size = eval(text.replace("`", ""), {"isqrt": isqrt}, sizes), parse_dim(text)
        except (ZeroDivisionError, ValueError, SyntaxError):
            continue
        assert substitute(size, sizes) == expected, text
        compared += 1
    assert compared > ROUNDS // 2


@pytest.mark.parametrize(
    ("parse", "form"),
    [(parse_dim, "{}"), (parse_type, "float32[{}, {}]"), (parse_conditions, "{} <= {} or {} == 1")],
)
def test_garbled_text_is_read_or_refused(parse, form, seed=0):
    chance, refused = random.Random(seed), 0
    for _ in range(ROUNDS):
        text = garbled(form.format(*[formula(chance, 2) for _ in range(3)]), chance)
        try:
            str(parse(text))
        except UsageError:
            refused += 1
    assert ROUNDS // 10 < refused < ROUNDS


@pytest.mark.parametrize(
    "text",
    [
        "(" * 900 + "a" + ")" * 900,
        "-" * 1900 + "a",
        "((((9**64)**64)**64)**64)**64",
        "((a**64)**64)**64",
        "(a + b + c + d + e + f + g)**64",
        "*".join(f"(a{i} + b{i})" for i in range(100)),
        "a + " * 1000 + "a",
    ],
    ids=lambda text: text[:20],
)
def test_text_past_a_limit_is_refused(text):
    with pytest.raises(UsageError):
        parse_dim(text)


@pytest.mark.parametrize("name", ["µ", "ª", "ﬁ", "批次", "a.b", "if", "a`b", "_0", "past + 1"])
def test_a_name_is_read_as_it_is_printed(name):
    size = parse_dim(f"`{name.replace('`', '``')}` + 1")
    assert substitute(parse_dim(str(size)), {name: 2}) == 3
