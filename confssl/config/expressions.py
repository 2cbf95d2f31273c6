"""Arithmetic and comparisons over columns, for constraints and formulas.

The syntax tree is interpreted here, node by node, so an expression can never run code.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from copy import copy
from functools import reduce
from itertools import product
from typing import Any

from confssl.core.errors import InputError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: lambda value: value * -1.0,
    ast.UAdd: lambda value: value * 1.0,
    ast.Not: lambda value: _is_true(value) == 0,
    ast.And: lambda left, right: _is_true(left) & _is_true(right),
    ast.Or: lambda left, right: _is_true(left) | _is_true(right),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_STRUCTURAL_NODES = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Name, ast.Load, ast.Constant)
_MAX_LENGTH = 500
_NUMBER_OR_BOOLEAN = re.compile(r"(?i)[+-]?\d*\.?\d+|true|false")
_TOKEN = re.compile(r"""(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|`(?P<quoted>(?:[^`]|``)+)`|(?P<word>\w+)|\s+""")


def _is_true(value: Any) -> Any:
    """Return where `value` is neither zero nor NaN."""
    return (value != 0) & (value == value)


def _check_order(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> None:
    """Raise if the lexical and the natural order of two strings disagree, as for 1.9 and 1.10."""
    if not (isinstance(left, str) or isinstance(right, str)):
        return
    for pair in product(*({side} if isinstance(side, str) else set(side) for side in (left, right))):
        if all(isinstance(text, str) for text in pair):
            padded = (re.sub(r"\d+", lambda digits: digits[0].zfill(40), text) for text in pair)
            if compare(*pair) != compare(*padded):
                raise InputError(f"the order of {pair[0]!r} and {pair[1]!r} is ambiguous. Use == or !=.")


def _check_quotes(column: Any, text: Any) -> None:
    """Raise if a numeric column is compared with a quoted number or Boolean, which no value would equal."""
    is_numeric = hasattr(column, "dtype") and column.dtype.kind in "biuf"
    if is_numeric and isinstance(text, str) and _NUMBER_OR_BOOLEAN.fullmatch(text) and (column == column).any():
        raise InputError(f"{text!r} is compared with numbers. Write it without quotes, and a Boolean as 1 or 0.")


def _compare(comparison: ast.cmpop, left: Any, right: Any) -> Any:
    _check_quotes(left, right)
    _check_quotes(right, left)
    result = (compare := _OPERATORS[type(comparison)])(left, right)
    if not isinstance(comparison, ast.Eq | ast.NotEq):
        _check_order(compare, left, right)
    return result


class Expression:
    """An expression such as ``cores * 2 <= memory``. Other names go in backticks, in which a backtick is doubled.

    >>> Expression("1 <= `heap size` / threads <= 4")({"heap size": 8, "threads": 4})
    True
    """

    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > _MAX_LENGTH:
            raise InputError(f"the expression is longer than {_MAX_LENGTH} characters. Split it in two.")
        self._aliases: dict[str, str] = {}
        try:
            self._tree = ast.parse(_TOKEN.sub(self._translate_token, text).strip(), mode="eval").body
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{text!r} is not an expression such as 'a + 2 * `b c` <= 16'.") from error
        for node in ast.walk(self._tree):
            is_allowed = not isinstance(node, ast.Constant) or isinstance(node.value, int | float | str)
            if not (is_allowed and (isinstance(node, _STRUCTURAL_NODES) or type(node) in _OPERATORS)):
                raise InputError(
                    f"{text!r} may contain only column names, numbers, quoted text, arithmetic, "
                    "comparisons, 'and', 'or' and 'not'."
                )
        self.names = self._collect_names(self._tree)

    def __call__(self, columns: Mapping[str, Any]) -> Any:
        try:
            return self._evaluate(self._tree, columns)
        except InputError as error:
            raise InputError(f"{self.text!r}: {error}") from None
        except (TypeError, ArithmeticError) as error:
            raise InputError(
                f"{self.text!r} cannot be computed: {error}. Text can only be compared, with == and !=."
            ) from error

    def split_conjunction(self) -> list[Expression]:
        """Return the operands of the top-level ``and``, or else the expression itself.

        >>> [part.names for part in Expression("a < 4 and (`b c` or d)").split_conjunction()]
        [['a'], ['b c', 'd']]
        """
        if not (isinstance(self._tree, ast.BoolOp) and isinstance(self._tree.op, ast.And)):
            return [self]
        parts = [copy(self) for _ in self._tree.values]
        for part, tree in zip(parts, self._tree.values, strict=True):
            part._tree, part.names = tree, self._collect_names(tree)
        return [condition for part in parts for condition in part.split_conjunction()]

    def list_numbers(self) -> list[float]:
        """Return the numeric literals, without their signs."""
        constants = (node.value for node in ast.walk(self._tree) if isinstance(node, ast.Constant))
        return [float(value) for value in constants if isinstance(value, int | float)]

    def _collect_names(self, tree: ast.expr) -> list[str]:
        return sorted({self._resolve_name(node) for node in ast.walk(tree) if isinstance(node, ast.Name)})

    def _translate_token(self, token: re.Match[str]) -> str:
        """Replace a quoted or non-ASCII name by an alias, as Python would normalise the micro sign to a Greek mu."""
        if token["text"] or (token["word"] and token[0].isascii()):
            return token[0]
        if not (name := token["quoted"] or token["word"]):
            return " "
        alias = f"__quoted_{len(self._aliases)}"
        self._aliases[alias] = name.replace("``", "`")
        return alias

    def _resolve_name(self, node: ast.Name) -> str:
        return self._aliases.get(node.id, node.id)

    def _evaluate(self, node: ast.expr, columns: Mapping[str, Any]) -> Any:
        def evaluate_child(child: ast.expr) -> Any:
            return self._evaluate(child, columns)

        match node:
            case ast.Name():
                return columns[self._resolve_name(node)]
            case ast.Constant(value=int() | float() as number):
                # Floats overflow at once, where 9**9**9 in integers would never end.
                return float(number)
            case ast.Constant():
                return node.value
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](evaluate_child(node.operand))
            case ast.BinOp():
                return _OPERATORS[type(node.op)](evaluate_child(node.left) * 1.0, evaluate_child(node.right) * 1.0)
            case ast.BoolOp():
                return reduce(_OPERATORS[type(node.op)], map(evaluate_child, node.values))
        assert isinstance(node, ast.Compare)
        terms = [evaluate_child(term) for term in (node.left, *node.comparators)]
        return reduce(operator.and_, map(_compare, node.ops, terms[:-1], terms[1:], strict=True))
