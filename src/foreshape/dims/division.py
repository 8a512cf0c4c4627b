"""Floor division and remainder, by the identities that hold whatever the symbols are."""

from functools import lru_cache
from math import gcd

from foreshape.dims.expr import (
    CACHE_SIZE,
    QUOTIENT,
    REMAINDER,
    Dim,
    Expr,
    Monomial,
    Terms,
    atom,
    from_terms,
    terms_of,
    without,
)


@lru_cache(CACHE_SIZE)
def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int):
        return dividend // divisor if isinstance(dividend, int) else _by_number(dividend, divisor)
    exact = divide_exactly(dividend, divisor)
    if exact is not None:
        return exact
    dividend, reduced = _cancel(dividend, divisor)
    if isinstance(reduced, int):
        return dividend // reduced
    return atom(QUOTIENT, (dividend, reduced)).expr


@lru_cache(CACHE_SIZE)
def remainder(dividend: Dim, divisor: Dim) -> Dim:
    quotient = floor_divide(dividend, divisor)
    inner = None if isinstance(quotient, int) else quotient.atom
    if isinstance(divisor, Expr) and inner and inner.kind == QUOTIENT and isinstance(inner.args[1], Expr):
        return atom(REMAINDER, (dividend, divisor)).expr
    return dividend - divisor * quotient


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Rounds up. The divisor is positive."""
    return (dividend + divisor - 1) // divisor


def _by_number(dividend: Expr, divisor: int) -> Dim:
    if divisor < 0:
        return floor_divide(-dividend, -divisor)
    if divisor == 1:
        return dividend
    # Multiples move out: (q*n + x) // n is q + x // n.
    carried, offset = divmod(dividend.constant, divisor)
    whole = from_terms({m: c // divisor for m, c in dividend.terms.items() if not c % divisor}, carried)
    terms = {m: c for m, c in dividend.terms.items() if c % divisor}
    if not terms:
        return whole
    # (g*x + r) // (g*n) is (x + r // g) // n.
    common = gcd(divisor, *terms.values())
    if common > 1:
        reduced = from_terms({m: c // common for m, c in terms.items()}, offset // common)
        return whole + floor_divide(reduced, divisor // common)
    rest = from_terms(terms, offset)
    # (x // m + a) // n is (x + a*m) // (m*n).
    for (first, *others), factor in terms.items():
        if first.kind == QUOTIENT and not others and factor in (1, -1):
            x, m = first.args
            if isinstance(m, int):
                inner = x if factor == 1 else m - 1 - x
                return whole + floor_divide(inner + (rest - factor * first.expr) * m, m * divisor)
    if next(iter(terms.values())) < 0:
        return whole - floor_divide(divisor - 1 - rest, divisor)
    return whole + atom(QUOTIENT, (rest, divisor)).expr


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    """A graded order on monomials, in which the leading term of a product is the product of leading terms."""
    return -len(monomial), [each.key for each in monomial]


def divide_exactly(dividend: Dim, divisor: Expr) -> Dim | None:
    """The polynomial q with q * divisor == dividend, if there is one."""
    lead = min(divisor.terms, key=_rank)
    quotient: Dim = 0
    while isinstance(dividend, Expr):
        top = min(dividend.terms, key=_rank)
        monomial = without(top, lead)
        factor, left_over = divmod(dividend.terms[top], divisor.terms[lead])
        if monomial is None or left_over:
            return None
        step = from_terms({monomial: factor})
        quotient += step
        dividend -= step * divisor
    return None if dividend else quotient


def _cancel(dividend: Dim, divisor: Expr) -> tuple[Dim, Dim]:
    """Strike out what both share. A factor of a divisor is not 0."""
    above, below = terms_of(dividend), terms_of(divisor)
    shared: Monomial = ()
    for factor in next(iter(below)):
        if all(without(monomial, (*shared, factor)) is not None for monomial in (*above, *below)):
            shared += (factor,)
    common = gcd(*above.values(), *below.values())

    def reduced(terms: Terms) -> Dim:
        return from_terms({without(m, shared) or (): c // common for m, c in terms.items()})

    top, bottom = reduced(above), reduced(below)
    if isinstance(bottom, Expr):
        # The divisor may be a number times a factor of the dividend: (x*(a + b)) // (2*a + 2*b).
        content = gcd(bottom.constant, *bottom.terms.values())
        primitive = bottom // content
        if (
            content > 1
            and isinstance(primitive, Expr)
            and (exact := divide_exactly(top, primitive)) is not None
        ):
            return exact, content
    return top, bottom
