"""What an operator does when it runs: its own record says, and failing that its dialect."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

from foreshape.dims import Dim, Expr
from foreshape.errors import ForeshapeError, ShapeError, Undecided, UsageError
from foreshape.graph import Call, Graph, Node
from foreshape.types import Type

HOST: Final = "cpu"
BUFFERS: Final = "buffers"  # the role of the weights that are not parameters
SIZED_BY_DATA: Final = "data decides the size of its result"
RECORD_PARTS: Final = ("flops", "aliases", "device", "stream", "host_inputs")


class Flops(NamedTuple):
    """What a `flops` part returns. A lone number stands for the products."""

    products: Dim = 0  # of matrix products and convolutions: 2 for each multiply-add
    other: Dim = 0  # all other arithmetic


class Traits(NamedTuple):
    """Each is a value, or a function of the rule's arguments. Inputs go by their place among those."""

    flops: Any = None  # Flops
    axes: Any = None  # the axis map that gives them, if they are not stated
    aliases: Any = None  # {output: the input whose memory it uses}
    device: Any = None
    stream: Any = None
    host_inputs: Any = None  # the inputs that are read on the CPU
    unread: Any = None  # the inputs of which only the type matters
    picked: Any = None  # the inputs of which it reads no more than it writes
    written: Any = None  # the inputs that it overwrites
    sync: Any = None  # why the host must wait for it; "" for no reason, and None if only its rule can tell
    copied: Any = None  # the input that it moves, if that is on another device than its output
    is_blocking: Any = True  # whether the host waits for that copy
    has_rule: bool = True
    is_link: bool = False  # it only hands tensors into or out of a body
    places: Sequence[Sequence[int]] | None = None  # the inputs that each argument holds, if not one each


class Entry(NamedTuple):
    """One body of a node, and how it is run."""

    graph: Graph
    arguments: Mapping[str, str]  # for each input of the body, a tensor outside whose memory it uses
    times: Dim = 1
    is_loop: bool = False
    counter: Expr | None = None  # the symbol that counts a loop's turns
    has_test: bool = False  # the body's first output says whether a loop goes on

    @classmethod
    def of(cls, graph: Graph, tensors: Sequence[str] = ()) -> Entry:
        """`tensors` are for its inputs in order, and "" for one that uses no memory from outside."""
        return cls(graph, {name: tensor for name, tensor in zip(graph.inputs, tensors) if tensor})


class Dialect(NamedTuple):
    traits_of: Callable[[Call], Traits]
    entries_of: Callable[[Node, Mapping[str, Type], Mapping[Graph, Mapping[str, Type]]], Sequence[Entry]]
    module_of: Callable[[Node], str]
    is_function: Callable[[Call], bool]  # whether other nodes may run the same body on other types
    is_eager: bool  # each operator runs as written: nothing is folded, and no arithmetic moves to the host
    fills: Container[
        str
    ] = ()  # the operators that only spell out a constant, when their inputs are constants
    roles_of: Callable[[Graph], Mapping[str, str]] = lambda _: {}  # such as "gradients", by tensor
    is_read: Callable[[Node], bool] = lambda _: False  # whether it hands its input's value to the program


def stated_by(call: Call, defaults: Traits) -> Traits:
    """The parts that the operator's record states win. Values that set a shape are read on the host."""
    operator = call.operator
    if operator and operator.needs and defaults.host_inputs is None and not defaults.sync and not call.bodies:
        defaults = defaults._replace(host_inputs=lambda *inputs: operator.needed(len(inputs)))
    stated = {part: getattr(operator, part, None) for part in RECORD_PARTS}
    # The axis maps of built-in operators are for sharding, and do not say what is multiplied.
    if operator and (
        operator.origin or not getattr(operator.rule, "__module__", "").startswith("foreshape.")
    ):
        stated["axes"] = operator.axes
    return defaults._replace(**{part: value for part, value in stated.items() if value is not None})


class Step:
    """A call on inputs of certain types. Nodes that agree in these share one, so it is worked out once."""

    __slots__ = ("aliases", "call", "inputs", "outputs", "traits")

    def __init__(
        self, call: Call, traits: Traits, inputs: Sequence[Type | None], outputs: Sequence[Type | None]
    ) -> None:
        self.call, self.traits, self.inputs, self.outputs = call, traits, inputs, outputs
        aliases = self.ask("aliases") or {}
        if not isinstance(aliases, Mapping) or not all(type(i) is int for i in (*aliases, *aliases.values())):
            raise self.misstated("aliases", "a dict from output to input, such as {0: 0}", aliases)
        self.aliases: Mapping[int, int] = {
            output: source
            for output, argument in aliases.items()
            for source in self._inputs_in(argument)[:1]
            if 0 <= output < len(outputs)
        }

    def ask(self, part: str) -> Any:
        """None where it is not stated, or cannot be told from these types."""
        stated = getattr(self.traits, part)
        return self._evaluate(part, stated) if callable(stated) else stated

    def positions(self, part: str) -> Sequence[int]:
        found = self.ask(part) or ()
        if not isinstance(found, tuple | list | range) or not all(type(each) is int for each in found):
            raise self.misstated(part, "positions of inputs, such as (1, 2)", found)
        return [position for argument in found for position in self._inputs_in(argument)]

    def _inputs_in(self, argument: int) -> Sequence[int]:
        if self.traits.places is not None:
            return self.traits.places[argument] if 0 <= argument < len(self.traits.places) else ()
        return [argument] if 0 <= argument < len(self.inputs) and self.inputs[argument] is not None else ()

    def _evaluate(self, part: str, stated: Callable[..., Any]) -> Any:
        """A function is given the keywords that it names; `results` is the list of the outputs' types."""
        args, kwargs = self.call.arrange(self.inputs)
        named, takes_any = _keywords(stated)
        offered = {"results": self.outputs, **self.call.attributes, **kwargs}
        keywords = {name: offered[name] for name in named if name in offered}
        try:
            return stated(*args, **({**kwargs, **keywords} if takes_any else keywords))
        except (Undecided, ShapeError):
            return None
        except ForeshapeError:
            raise
        except Exception as error:
            if not all(getattr(each, "shape", ()) is not None for each in (*self.inputs, *self.outputs)):
                return None  # it tripped over a rank that is unknown
            raise UsageError(
                f"the {part} of {self.call.name} raised {type(error).__name__} on {list(args)}: {error}"
            ) from error

    def misstated(self, part: str, wanted: str, found: object) -> UsageError:
        return UsageError(f"the {part} of {self.call.name} must be {wanted}, not {found!r}")


@lru_cache(1024)
def _keywords(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names that it takes by keyword, and whether it takes any other."""
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return named, any(each.kind == each.VAR_KEYWORD for each in parameters)
