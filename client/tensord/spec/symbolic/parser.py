"""Parse and evaluate an expression over sizes, such as `2*N + 1`. Nothing in the text is run as code."""

import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

from tensord.spec import limits
from tensord.spec.errors import InvalidArgumentError, TooLargeError, show
from tensord.spec.symbolic.guards import guard
from tensord.spec.symbolic.values import SymBool, is_symbolic, sym_max, sym_min, validate_symbol_name

MAX_DEPTH = 64
_LARGEST = 2**256

_TOKEN = re.compile(r"[0-9]+|[A-Za-z_][A-Za-z0-9_]*|\*\*|//|[=!<>]=|\S")
_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER = range(1, 9)
_BINARY: dict[str, tuple[int, Callable[[Any, Any], Any]]] = {
    "or": (_OR, operator.or_), "and": (_AND, operator.and_),
    "==": (_COMPARISON, operator.eq), "!=": (_COMPARISON, operator.ne), "<": (_COMPARISON, operator.lt),
    "<=": (_COMPARISON, operator.le), ">": (_COMPARISON, operator.gt), ">=": (_COMPARISON, operator.ge),
    "+": (_SUM, operator.add), "-": (_SUM, operator.sub),
    "*": (_PRODUCT, operator.mul), "//": (_PRODUCT, operator.floordiv), "%": (_PRODUCT, operator.mod),
    "**": (_POWER, operator.pow),
}  # fmt: skip
_FUNCTIONS = {"min": sym_min, "max": sym_max}


def evaluate(text: str, lookup: Callable[[str], Any], *, max_length: float | None = None) -> Any:
    """Return the expression's integer or boolean value. `lookup` gives each symbol's value, which may be symbolic."""
    if len(text) > (max_length := max_length or limits.current.get().expression_length):
        raise TooLargeError(f"an expression may have {max_length} characters, and this one has {len(text)}")
    return _Parser(text, lookup).parse()


class _Parser:
    """A precedence-climbing parser that computes as it reads. `_tokens` is a stack, with "" for the end of the text."""

    def __init__(self, text: str, lookup: Callable[[str], Any]) -> None:
        self._text, self._lookup = text, lookup
        self._tokens = ["", *reversed(_TOKEN.findall(text))]

    def parse(self) -> Any:
        value = self._expression(0, 0)
        self._expect("")
        return value

    def _expression(self, min_precedence: int, depth: int) -> Any:
        """Read an expression for as long as its operators bind more tightly than `min_precedence`."""
        if depth > MAX_DEPTH:
            raise TooLargeError(f"an expression may be nested {MAX_DEPTH} deep")
        value, last_compared = self._operand(min_precedence, depth + 1), None
        while (precedence := _BINARY.get(self._tokens[-1], (0,))[0]) > min_precedence:
            op = self._tokens.pop()
            other = self._expression(_PRODUCT if precedence == _POWER else precedence, depth + 1)
            if precedence == _COMPARISON and last_compared is not None:  # a < b < c
                value &= self._apply(op, last_compared, other)
            else:
                value = self._apply(op, value, other)
            last_compared = other if precedence == _COMPARISON else None
        return value

    def _operand(self, min_precedence: int, depth: int) -> Any:
        """Read a number, a symbol, a call of `min` or `max`, a unary operation or an expression in parentheses."""
        token = self._tokens.pop()
        if token in ("-", "+"):
            return self._apply(token, 0, self._expression(_PRODUCT, depth))
        if token == "not" and min_precedence <= _NOT:
            condition = self._condition(self._expression(_NOT, depth))
            return ~condition if type(condition) is SymBool else not condition
        if token == "(":
            value = self._expression(0, depth)
            self._expect(")")
            return value
        if token in _FUNCTIONS:
            self._expect("(")
            parts = [self._expression(0, depth)]
            while self._tokens[-1] == "," and self._tokens.pop():
                parts.append(self._expression(0, depth))
            self._expect(")")
            if len(parts) < 2:
                self._fail(f"{token} takes two sizes or more")
            return _FUNCTIONS[token](*parts)
        if token.isascii() and token.isdigit():
            return self._check_magnitude(int(token) if len(token) < 100 else _LARGEST + 1)
        if not token.isidentifier() or self._tokens[-1] == "(":
            self._fail(f"it has {show(token) if token else 'nothing'} where a number, a symbol, min or max belongs")
        return self._lookup(validate_symbol_name(token))

    def _apply(self, op: str, a: Any, b: Any) -> Any:
        if op in ("and", "or"):
            a, b = self._condition(a), self._condition(b)
        elif op == "**" and (is_symbolic(b) or not 0 <= b <= 64):
            self._fail("a power is a number from 0 to 64")
        elif op in ("//", "%") and (can_divide := b != 0) is not True:
            if can_divide is False:
                self._fail("it divides by 0")
            guard(can_divide)
        return self._check_magnitude(_BINARY[op][1](a, b))

    def _condition(self, value: Any) -> Any:
        if type(value) not in (bool, SymBool):
            self._fail("and, or and not take comparisons")
        return value

    def _check_magnitude(self, value: Any) -> Any:
        if type(value) is int and abs(value) > _LARGEST:
            raise TooLargeError(f"{show(self._text)} goes past 2^256")
        return value

    def _expect(self, expected: str) -> None:
        if (token := self._tokens.pop()) != expected:
            advice = "; divide with //" if token == "/" else ""
            self._fail(f"it has {show(token) if token else 'nothing'} where {expected or 'its end'} belongs{advice}")

    def _fail(self, reason: str) -> NoReturn:
        raise InvalidArgumentError(f"{show(self._text)} is not an expression over sizes: {reason}")
