"""Ask an operator's record how it shards: its axis map, its linearity and its local rule."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from inspect import Parameter, signature
from typing import Any, Final, TypeAlias

from foreshape.axes import AxisMap
from foreshape.errors import ForeshapeError, Undecided, UsageError
from foreshape.graph import Call
from foreshape.registry import Operator
from foreshape.types import FLOATS, Shape, Tensor, Type

Groups: TypeAlias = Sequence[Sequence[int]]
RecordOf: TypeAlias = Callable[[Call], Operator | None]

FIRST: Final = ((0,),)  # linear in the first input
EITHER: Final = ((0,), (1,))  # a product
BIASED: Final = ((0, 2), (1, 2))  # a product, plus the third input
ALL: Final = (range(1 << 30),)  # a sum, or a joining, of however many
_OUR_RULES: Final = ("foreshape.onnx.", "foreshape.torch.")


def each_input(*operands: Any) -> Groups:
    """Linear in each by itself, as a product of however many is."""
    return [(position,) for position in range(len(operands))]


def is_built_in(operator: Operator) -> bool:
    return getattr(operator.rule, "__module__", "").startswith(_OUR_RULES)


def table_of(*rows: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """From rows of names, an axis map, and optionally linearity and a local rule. A later row wins."""
    return {
        name: dict(zip(("axes", "linear", "local"), parts))
        for names, *parts in rows
        for name in names.split()
    }


def completed(operator: Operator | None, parts: Mapping[str, Any] | None) -> Operator | None:
    """A built-in record with its row of a table. A user's own record says all that there is to say."""
    if operator is None or parts is None or operator.axes or not is_built_in(operator):
        return operator
    return replace(operator, **parts)


class Parts:
    """The parts of a record, for one call on inputs of given types."""

    def __init__(
        self, operator: Operator, call: Call, inputs: Sequence[Type | None], results: Sequence[Type]
    ) -> None:
        self.operator, self.call, self.inputs, self.results = operator, call, inputs, results
        self.args, self.kwargs = call.arrange(inputs)

    def tensor_positions(self) -> list[int]:
        """The inputs that reach the rule as tensors: the others are omitted, or become plain numbers."""
        if self.args is self.inputs:
            return [i for i, each in enumerate(self.inputs) if each is not None]
        remaining = enumerate(self.inputs)
        given = _tensors([*self.args, *self.kwargs.values()])
        return [next(i for i, each in remaining if _became(each, tensor)) for tensor in given]

    def axes(self) -> AxisMap | None:
        found = self.operator.axes and self._ask("axes", self.operator.axes)
        if found is not None and not isinstance(found, AxisMap):
            raise self.broken("axes", f"must return an AxisMap or None, and returned {found!r}")
        return found

    def linear(self) -> Groups:
        linear = self.operator.linear
        groups: Groups = (self._ask("linear", linear) or ()) if callable(linear) else linear
        if type(groups) not in (list, tuple) or any(
            type(each) not in (list, tuple, range) for each in groups
        ):
            raise self.broken(
                "linear", f"is a list of groups of inputs, such as [(0,), (1,)]; not {groups!r}"
            )
        return groups

    def local(self, pieces: Sequence[Shape]) -> Mapping[int | str, Any]:
        """The arguments, by position or name, that differ on a rank whose outputs have these shapes."""
        found = self.operator.local and self._ask("local", self.operator.local, pieces=pieces)
        if found is not None and not isinstance(found, Mapping):
            raise self.broken("local", f"must return the arguments to replace, as a dict; not {found!r}")
        return found or {}

    def broken(self, part: str, what: str) -> UsageError:
        return UsageError(f"the part {part!r} of {self.operator.name}, at {self.operator.place}, {what}")

    def _ask(self, part: str, function: Callable[..., Any], **more: Any) -> Any:
        """A part gets the keywords that it names: attributes, `results`, and for a local rule `pieces`."""
        named, takes_any = _keywords(function)
        keywords = dict(self.kwargs) if takes_any else {}
        if named:
            offered = {**self.call.attributes, **self.kwargs, "results": self.results, **more}
            keywords.update({name: offered[name] for name in named if name in offered})
        try:
            return function(*self.args, **keywords)
        except Undecided:
            return None
        except ForeshapeError:
            raise
        except Exception as error:
            raise self.broken(part, f"raised {type(error).__name__}: {error}") from error


@lru_cache(1024)
def _keywords(function: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    parameters = signature(function).parameters.values()
    kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    named = tuple(each.name for each in parameters if each.kind in kinds)
    return named, any(each.kind == Parameter.VAR_KEYWORD for each in parameters)


def _became(given: Type | None, arranged: Tensor) -> bool:
    """Autocast may have changed its dtype."""
    is_float = isinstance(given, Tensor) and given.dtype in FLOATS and given.dtype != "float64"
    return given is arranged or (is_float and getattr(given, "shape", None) == arranged.shape)


def _tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from _tensors(each)
