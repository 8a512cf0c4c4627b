"""One record for each operator, and the one decorator that makes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import CO_VARKEYWORDS
from typing import Any, Final, Literal, TypeAlias, TypeVar

from foreshape.axes import AxisMap
from foreshape.errors import UsageError

NEWEST: Final = 1 << 30

Rule: TypeAlias = Callable[..., Any]
"""Takes the inputs' types by position and attributes by keyword; returns a type, or several."""

_F = TypeVar("_F", bound=Rule)


@dataclass(frozen=True, eq=False)
class Operator:
    """Every callable part takes the arguments that the rule takes."""

    name: str  # "Conv", or with its domain, "acme::Patchify"
    rule: Rule
    since: int = 1
    until: int = NEWEST  # the first version that this record does not serve
    needs: Sequence[int] | Literal["all"] = ()  # the inputs whose values set the shapes of the outputs
    carries: bool = False  # the rule works out small values, where its inputs have them
    optional_outputs: bool = False  # a node may leave out the last outputs
    random: bool = False  # equal inputs need not give equal outputs
    recasts: bool = False  # an output of the same type as the first input has the same elements
    sized_by_running: bool = False  # a back end may run it though no type bounds the size of its outputs
    kernel: Callable[..., Any] | None = None  # a numpy function, which is run on known values
    origin: str = ""  # where it was registered, if not where its rule is
    axes: Callable[..., AxisMap | None] | None = None
    linear: Sequence[Sequence[int]] | Callable[..., Any] = ()  # groups of inputs that pass partial sums
    local: Callable[..., Any] | None = None  # given pieces, the arguments to replace on one rank
    flops: Callable[..., Any] | None = None  # where the axis map does not give them
    aliases: Mapping[int, int] | Callable[..., Any] | None = None  # output -> the input whose memory it uses
    device: str | Callable[..., Any] | None = None  # where it runs, if not where its inputs are
    stream: str | Callable[..., Any] | None = None  # if not the compute stream
    host_inputs: Sequence[int] | None = None  # the inputs that are read on the CPU
    keywords: frozenset[str] | None = field(init=False)  # what the rule accepts; None for anything
    required: frozenset[str] | None = field(init=False)  # of the keyword-only, those with no default

    def __post_init__(self) -> None:
        code = getattr(self.rule, "__code__", None)
        keywords = required = None
        if code is not None and not code.co_flags & CO_VARKEYWORDS:
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            keywords = frozenset(names)
            required = frozenset(names[code.co_argcount :]).difference(self.rule.__kwdefaults__ or ())
        object.__setattr__(self, "keywords", keywords)
        object.__setattr__(self, "required", required)

    @property
    def place(self) -> str:
        code = getattr(self.rule, "__code__", None)
        return self.origin or (f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self.rule))

    def needed(self, input_count: int) -> Sequence[int]:
        """The positions of the inputs whose values it needs, among so many."""
        if isinstance(self.needs, str):
            return range(input_count)
        if max(self.needs, default=0) < input_count:
            return self.needs
        return [position for position in self.needs if position < input_count]


_OPERATORS: dict[str, list[Operator]] = {}
ON_CHANGE: Final[list[Callable[[], None]]] = []  # called whenever the records of an operator change


def _store(name: str, records: list[Operator]) -> None:
    _OPERATORS[name] = records
    for notify in ON_CHANGE:
        notify()


def register(operator: Operator, *, replacing: bool = False) -> None:
    """A later record wins where it replaces an earlier one; the earlier still serves its other versions."""
    if not callable(operator.rule):
        raise UsageError(f"the rule for {operator.name} must be a function, not {operator.rule!r}")
    if operator.since >= operator.until:
        raise UsageError(f"{operator.name} serves no version: since={operator.since}, until={operator.until}")
    records = _OPERATORS.get(operator.name, [])
    for other in records:
        if not replacing and other.since < operator.until and operator.since < other.until:
            raise UsageError(
                f"{operator.name} is registered twice, at {other.place} and at {operator.place}; "
                "pass replace=True if the second should win"
            )
    _store(operator.name, [operator, *records])


def op(*names: str, replace: bool = False, **parts: Any) -> Callable[[_F], _F]:
    """Register the decorated rule under each name. `parts` are the other fields of `Operator`."""

    def decorate(rule: _F) -> _F:
        for name in names:
            register(Operator(name, rule, **parts), replacing=replace)
        return rule

    return decorate


def withdraw(operator: Operator) -> None:
    """Undo `register`."""
    _store(operator.name, [record for record in _OPERATORS[operator.name] if record is not operator])


def lookup(name: str, version: int = NEWEST - 1) -> Operator | None:
    for record in _OPERATORS.get(name, ()):
        if record.since <= version < record.until:
            return record
    return None


def operators() -> Iterator[Operator]:
    for records in list(_OPERATORS.values()):
        yield from records
