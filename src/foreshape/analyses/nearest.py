"""Find the sizes nearest to some given ones that meet a set of conditions."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from math import inf, log
from typing import Final, TypeAlias

from foreshape.analyses.entailment import facts_of, options_of
from foreshape.dims import AnyOf, Condition, substitute_in, symbol
from foreshape.dims.periodic import LONGEST_PERIOD

Sizes: TypeAlias = dict[str, int]

BEAM: Final = 8  # how many partly repaired candidates are followed at once
MAX_ROUNDING: Final = 7  # blind guesses round to powers of two up to this exponent


def broken_by(sizes: Mapping[str, int], conditions: Sequence[Condition]) -> list[Condition]:
    return [each for each in conditions if substitute_in(each, sizes) is False]


def distance(given: Mapping[str, int], sizes: Mapping[str, int]) -> float:
    """By ratios, so that 2048 to 2047 is a smaller change than 2 to 1."""
    return sum(abs(log((sizes[name] + 1) / (size + 1))) for name, size in given.items())


def repairs(given: Sizes, conditions: Sequence[Condition]) -> list[Sizes]:
    """Sizes that break no condition, nearest first. Each step mends a broken one by moving one size."""
    found: list[Sizes] = []
    beam: list[Sizes] = [{}]  # the sizes that each candidate has moved
    while beam:
        steps = []
        for moved in beam:
            broken = broken_by(given | moved, conditions)
            if not broken and given | moved not in found:
                found.append(given | moved)
            names = {each.name for condition in broken[:1] for each in condition.symbols}
            for name in sorted(names - moved.keys()):
                steps += [moved | {name: n} for n in _moves(name, given, moved, conditions)]
        beam = sorted(steps, key=lambda moved: distance(given, given | moved))[:BEAM]
    return sorted(found, key=lambda sizes: distance(given, sizes))


def roundings(given: Sizes) -> Iterator[Sizes]:
    """Guesses, for a failure that no condition explains: sizes rounded up to powers of two."""
    for step in (2**exponent for exponent in range(1, MAX_ROUNDING + 1)):
        rounded = {name: size + -size % step for name, size in given.items() if size > step and size % step}
        yield from (given | {name: size} for name, size in rounded.items())
        if len(rounded) > 1:
            yield given | rounded


def _moves(name: str, given: Sizes, moved: Sizes, conditions: Sequence[Condition]) -> list[int]:
    """The nearest values on either side: with the other sizes held; and with those that may move, free."""
    linked = [each for each in conditions if any(size.name == name for size in each.symbols)]
    held = {other: size for other, size in (given | moved).items() if other != name}
    moves = _around(name, given[name], [substitute_in(each, held) for each in linked])
    if any(len(each.symbols) > 1 for each in linked):
        moves += _around(name, given[name], [substitute_in(each, moved) for each in conditions])
        moves += [
            n
            for each in broken_by(given | moved, linked)[:1]
            for n in _around(name, given[name], [substitute_in(each, held)])
        ]
    return [n for n in dict.fromkeys(moves) if n != given[name]]


def _around(name: str, value: int, conditions: list[bool | Condition]) -> list[int]:
    own = [c for c in conditions if not isinstance(c, bool) and any(s.name == name for s in c.symbols)]
    choices = next((options_of(each) for each in own if isinstance(each, AnyOf)), [True])
    found = []
    for choice in choices:
        facts = facts_of([*conditions, choice])
        low, high = facts.bounds(symbol(name)) if facts else (inf, -inf)
        for start, step in ((min(value, high), -1), (max(value, low), 1)) if low <= high else ():
            for n in islice(count(int(start), step), LONGEST_PERIOD):
                if not max(low, 0) <= n <= high:
                    break
                if not broken_by({name: n}, own):
                    found.append(n)
                    break
    below, above = [n for n in found if n <= value], [n for n in found if n >= value]
    return sorted(below)[-1:] + sorted(above)[:1]
