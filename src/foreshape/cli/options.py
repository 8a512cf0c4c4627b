"""The argument and options of every command that reads a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import click

from foreshape.errors import UsageError

if TYPE_CHECKING:
    from foreshape.api.result import Result

_TOKENS: Final = re.compile(r"`[^`]*`|.", re.DOTALL)
_SPACE_BETWEEN_PAIRS: Final = re.compile(r"(=\s*\d+|\])\s+(?=[^\W\d][\w.:/]*\s*=)")


class Request(NamedTuple):
    """A model, and what the user says of it."""

    model: str  # a path, or package.module:factory
    dims: dict[str, int | str]
    inputs: dict[str, str]
    assume: Sequence[str]
    freeze: bool
    as_json: bool

    def infer(self, *, strict: bool = True) -> Result:
        from foreshape.api.infer import infer

        return infer(
            self.model,
            dims=self.dims,
            inputs=self.inputs,
            assume=self.assume,
            freeze=self.freeze,
            strict=strict,
        )


_PARAMETERS: Final = [
    click.argument("model"),
    click.option("--dim", "dims", multiple=True, metavar="NAME=N", help="Bind input sizes: batch=1,seq=7."),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="NAME=TYPE",
        help='Set the type of an input: "x=float32[batch,3,224,224]".',
    ),
    click.option("--assume", multiple=True, metavar="CONDITION", help='Take as true: "h % 32 == 0".'),
    click.option("--freeze", is_flag=True, help="Make constants of initializers that are inputs too."),
    click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="FILE",
        type=click.Path(path_type=Path),
        help="Run a Python file that adds operators.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
]


def model_options(function: Callable[..., None]) -> Callable[..., None]:
    """Put it directly under `@click.command`. The function takes a Request, then its own options."""

    @wraps(function)
    def run(
        model: str,
        dims: Sequence[str],
        inputs: Sequence[str],
        assume: Sequence[str],
        freeze: bool,
        plugins: Sequence[Path],
        as_json: bool,
        **others: Any,
    ) -> None:
        types = parse_pairs(inputs, "--input", "x=float32[batch,3]")
        request = Request(model, parse_dims(dims), types, assume, freeze, as_json)
        load_plugins(plugins)
        function(request, **others)

    for parameter in reversed(_PARAMETERS):
        parameter(run)
    return run


def load_plugins(paths: Iterable[Path]) -> None:
    for path in paths:
        from foreshape.api.plugins import load_plugin

        load_plugin(path)


def parse_dims(texts: Iterable[str], option: str = "--dim") -> dict[str, int | str]:
    pairs = parse_pairs(texts, option, "batch=1,seq=7")
    return {name: int(size) if re.fullmatch(r"[+-]?\d{1,30}", size) else size for name, size in pairs.items()}


def parse_pairs(texts: Iterable[str], option: str, example: str) -> dict[str, str]:
    """NAME=VALUE pairs, one or several to a text. A name may hold anything, so the last `=` divides."""
    pairs: dict[str, str] = {}
    for text in texts:
        for piece in _pieces(text):
            name, _, value = (part.strip() for part in piece.rpartition("="))
            if not name or not value:
                raise UsageError(f'cannot read {option} "{text}"; write it like {option} "{example}"')
            name = _unquoted(name)
            if pairs.setdefault(name, value) != value:
                raise UsageError(f"{option} gives {name!r} twice, as {pairs[name]} and as {value}")
    return pairs


def _pieces(text: str) -> Iterator[str]:
    """Split after each value, at a comma, semicolon or space that no bracket or backtick encloses."""
    piece, depth = "", 0
    for token in _TOKENS.findall(_SPACE_BETWEEN_PAIRS.sub(r"\1,", text)):
        depth += (token in "([") - (token in ")]")
        if token in ",;" and depth <= 0 and "=" in piece:
            yield piece
            piece, depth = "", 0
        else:
            piece += token
    if piece.strip() or not text.strip():
        yield piece


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "`'\"" else name
