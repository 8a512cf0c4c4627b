"""Random formulas as Python text, so that Python's own integers are the oracle."""

import itertools
import math

NAMES = ("a", "b", "c")  # two sizes, and a value that may be negative
POINTS = [
    dict(zip(NAMES, sizes)) for sizes in itertools.product(range(13), (0, 1, 2, 3, 5, 8), (-3, -1, 0, 1, 4))
]
COMPARISONS = ("==", "!=", ">=", "<=", ">", "<")


def _broadcast(*sizes):
    if len(set(sizes) - {1}) > 1:
        raise ArithmeticError("the sizes do not broadcast")
    return next((size for size in sizes if size != 1), 1)


FUNCTIONS = {"broadcast": _broadcast, "isqrt": lambda n: math.isqrt(max(n, 0))}


def random_formula(rng, depth=3):
    if not depth or rng.random() < 0.15:
        return rng.choice(NAMES[: rng.randint(1, 3)]) if rng.random() < 0.7 else str(rng.randint(0, 8))
    x, y = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    n = rng.choice((2, 2, 3, 4, 6, 8, -2, -3))
    return rng.choice(
        [
            f"({x} + {y})",
            f"({x} - {y})",
            f"({x} + {n})",
            f"({x} * {y})",
            f"({x} * {n})",
            f"({x} // {n})",
            f"(({x} + {abs(n) - 1}) // {abs(n)})",
            f"({x} % {n})",
            f"({x} // {y})",
            f"({x} % {y})",
            f"min({x}, {y})",
            f"max({x}, {y})",
            f"isqrt({x})",
            f"broadcast({rng.choice(NAMES)}, {x})",
            f"({x} if {random_comparison(rng, depth // 2)} else {y})",
        ]
    )


def random_comparison(rng, depth=2):
    return (
        f"{random_formula(rng, depth)} {rng.choice(COMPARISONS)} {random_formula(rng, rng.randint(0, depth))}"
    )


def random_requirement(rng):
    """The kinds that operators make, which random comparisons seldom hit."""
    x, y, z = (random_formula(rng, rng.choice((0, 0, 1))) for _ in "xyz")
    n, k = rng.choice((2, 3, 4)), rng.randint(0, 3)
    return rng.choice(
        [
            f"{x} % {n} == {k % n}",
            f"{n} * (({x} + {k}) // {n}) == {x}",
            f"2 * ((a + {k}) // 4) == (a + {k // 2}) // 2",
            f"{x} == {y} + {z}",
            f"{x} * {y} == {z}",
            f"{x} * {y} >= 1",
            f"{x} * {y} == {x} * {z}",
            f"{x} % {y} == 0",
            f"{x} >= {k}",
            f"{x} + {y} <= {n * k}",
            f"min({x}, {n}) == {x}",
            f"broadcast(a, {x}) == {x}",
            f"{x} == {y} or {x} == 1 or {y} == 1",
        ]
    )


def values_of(text, points=POINTS):
    """What Python makes of the text at each point; None where it is undefined."""
    code = compile(text, "<formula>", "eval")
    values = []
    for point in points:
        try:
            values.append(eval(code, FUNCTIONS, point))
        except ArithmeticError:
            values.append(None)
    return values
