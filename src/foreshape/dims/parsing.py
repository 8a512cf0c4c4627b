"""Read formulas and conditions from text. Nothing in the text is ever run."""

import ast
import re
import warnings
from collections.abc import Callable
from typing import Final

from foreshape.dims.conditions import Condition, Truth, any_of, at_least, equal, unequal
from foreshape.dims.expr import MAX, MIN, Dim, Expr, key_of, symbol
from foreshape.dims.forms import broadcast_of, conditional, extreme, isqrt
from foreshape.errors import UsageError

MAX_TEXT: Final = 2_000  # characters
MAX_EXPANDED: Final = 20_000  # the bulk of a formula once it is multiplied out
MAX_POWER: Final = 64

_QUOTED: Final = re.compile(r"`((?:[^`]|``)*)`")
_COMPARISONS: Final[dict[type, Callable[[Dim, Dim], Truth]]] = {
    ast.Eq: equal,
    ast.NotEq: unequal,
    ast.GtE: at_least,
    ast.Gt: lambda a, b: at_least(a, b + 1),
    ast.LtE: lambda a, b: at_least(b, a),
    ast.Lt: lambda a, b: at_least(b, a + 1),
}


def parse_dim(text: str) -> Dim:
    """Read a size such as `(h + 31) // 32`."""
    reader = _Reader(text, "write a formula like (h + 31) // 32")
    with reader:
        return reader.size(reader.tree())


def parse_conditions(text: str) -> list[bool | Condition]:
    """Read `1 <= seq <= 4096 and h % 32 == 0` as the conditions that must all hold."""
    reader = _Reader(text, "write a condition like h % 32 == 0 and seq <= 4096")
    with reader:
        return reader.conditions(reader.tree())


class _Reader:
    """As a context manager, it turns every way in which text can fail into one clear error."""

    def __init__(self, text: str, advice: str) -> None:
        self._text, self._advice = text, advice
        self._quoted: dict[str, str] = {}

    def __enter__(self) -> None:
        if len(self._text) > MAX_TEXT:
            raise UsageError(f"a formula may have {MAX_TEXT} characters; this one has {len(self._text)}")

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, SyntaxError | ValueError | ZeroDivisionError | RecursionError | MemoryError):
            cause = {ZeroDivisionError: "it divides by zero", ValueError: str(error)}.get(type(error))
            raise UsageError(f"cannot read {self._text!r}: {cause or self._advice}") from None

    def tree(self) -> ast.expr:
        prefix = "_" * (len(max(re.findall("_+", self._text), default="", key=len)) + 1)

        def stand_in(match: re.Match[str]) -> str:
            alias = f"{prefix}{len(self._quoted)}"
            self._quoted[alias] = match[1].replace("``", "`")
            return f" {alias} "

        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_QUOTED.sub(stand_in, self._text).strip(), mode="eval").body

    def size(self, node: ast.expr) -> Dim:
        match node:
            case ast.Constant(value=int() as number) if not isinstance(number, bool):
                return number
            case ast.Name(id=name):
                return symbol(self._quoted.get(name, name))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self.size(operand)
            case ast.BinOp(left=left, op=operator, right=right):
                return _apply(operator, self.size(left), self.size(right))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[_, _, *_] as args, keywords=[]):
                return extreme(MIN if name == "min" else MAX, map(self.size, args))
            case ast.Call(func=ast.Name(id="broadcast"), args=[_, _, *_] as args, keywords=[]):
                return broadcast_of(map(self.size, args))
            case ast.Call(func=ast.Name(id="isqrt"), args=[arg], keywords=[]):
                return isqrt(self.size(arg))
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                tests = self._chain(test) if isinstance(test, ast.Compare) else [unequal(self.size(test), 0)]
                if len(tests) == 1:
                    return conditional(tests[0], self.size(then), self.size(otherwise))
        raise ValueError(
            f"{ast.unparse(node)!r} is not a size; use whole numbers, names, + - * // % **, "
            "min, max, broadcast, isqrt and `a if c else b`"
        )

    def conditions(self, node: ast.expr) -> list[bool | Condition]:
        match node:
            case ast.BoolOp(op=ast.And(), values=parts) | ast.Tuple(elts=parts):
                return [condition for part in parts for condition in self.conditions(part)]
            case ast.BoolOp(op=ast.Or(), values=parts):
                options = [self.conditions(part) for part in parts]
                if all(len(option) == 1 for option in options):
                    return [any_of(*[option[0] for option in options])]
                raise ValueError("each side of `or` must be one comparison")
            case ast.Compare():
                return list(self._chain(node))
        raise ValueError("it needs a comparison: == != < <= > or >=")

    def _chain(self, node: ast.Compare) -> list[Truth]:
        if any(type(operator) not in _COMPARISONS for operator in node.ops):
            raise ValueError("compare with == != < <= > or >=")
        sizes = [self.size(each) for each in (node.left, *node.comparators)]
        return [_COMPARISONS[type(op)](a, b) for op, a, b in zip(node.ops, sizes, sizes[1:])]


def _apply(operator: ast.operator, left: Dim, right: Dim) -> Dim:
    match operator:
        case ast.Add():
            return left + right
        case ast.Sub():
            return left - right
        case ast.Mult():
            return _times(left, right)
        case ast.FloorDiv():
            return left // right
        case ast.Mod():
            return left % right
        case ast.Pow() if isinstance(right, int) and 0 <= right <= MAX_POWER:
            power: Dim = 1
            for _ in range(right):
                power = _times(power, left)
            return power
        case ast.Pow():
            raise ValueError(f"an exponent must be a number from 0 to {MAX_POWER}")
        case ast.Div():
            raise ValueError("sizes are whole numbers: divide with //")
    raise ValueError("the operators are + - * // % and **")


def _times(left: Dim, right: Dim) -> Dim:
    counts = [len(side.terms) + 1 if isinstance(side, Expr) else 1 for side in (left, right)]
    if len(key_of(left)) * counts[1] + len(key_of(right)) * counts[0] > MAX_EXPANDED:
        raise ValueError("it is too large once multiplied out")
    return left * right
