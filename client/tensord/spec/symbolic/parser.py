"""Read an expression over sizes. It computes as it reads, with what each name stands for; nothing is run as code."""

import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

from tensord.spec import limits
from tensord.spec.errors import InvalidArgumentError, TooLargeError, show
from tensord.spec.symbolic.guards import guard
from tensord.spec.symbolic.values import SymBool, extreme, is_symbolic, validate_symbol_name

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
_FUNCTIONS = {"min": "Least", "max": "Most"}


def evaluate(text: str, meaning: Callable[[str], Any], *, max_length: float | None = None) -> Any:
    """An integer or a truth, which is symbolic if what `meaning` gives for a name is."""
    if len(text) > (max_length := max_length or limits.current.get().expression_length):
        raise TooLargeError(f"an expression may have {max_length} characters, and this one has {len(text)}")
    return _Reader(text, meaning).whole()


class _Reader:
    def __init__(self, text: str, meaning: Callable[[str], Any]) -> None:
        self._text, self._meaning = text, meaning
        self._left = ["", *reversed(_TOKEN.findall(text))]

    def whole(self) -> Any:
        value = self._above(0, 0)
        self._expect("")
        return value

    def _above(self, level: int, depth: int) -> Any:
        """As far as the operators bind more tightly than `level`."""
        if depth > MAX_DEPTH:
            raise TooLargeError(f"an expression may be nested {MAX_DEPTH} deep")
        value, compared = self._first(level, depth + 1), None
        while (own := _BINARY.get(self._left[-1], (0,))[0]) > level:
            sign = self._left.pop()
            other = self._above(_PRODUCT if own == _POWER else own, depth + 1)
            if own == _COMPARISON and compared is not None:  # a < b < c
                value &= self._apply(sign, compared, other)
            else:
                value = self._apply(sign, value, other)
            compared = other if own == _COMPARISON else None
        return value

    def _first(self, level: int, depth: int) -> Any:
        token = self._left.pop()
        if token in ("-", "+"):
            return self._apply(token, 0, self._above(_PRODUCT, depth))
        if token == "not" and level <= _NOT:
            truth = self._truth(self._above(_NOT, depth))
            return ~truth if type(truth) is SymBool else not truth
        if token == "(":
            value = self._above(0, depth)
            self._expect(")")
            return value
        if token in _FUNCTIONS:
            self._expect("(")
            parts = [self._above(0, depth)]
            while self._left[-1] == "," and self._left.pop():
                parts.append(self._above(0, depth))
            self._expect(")")
            if len(parts) < 2:
                self._refuse(f"{token} takes two sizes or more")
            return extreme(_FUNCTIONS[token], *parts)
        if token.isascii() and token.isdigit():
            return self._limited(int(token) if len(token) < 100 else _LARGEST + 1)
        if not token.isidentifier() or self._left[-1] == "(":
            self._refuse(f"it has {show(token) if token else 'nothing'} where a number, a symbol, min or max belongs")
        return self._meaning(validate_symbol_name(token))

    def _apply(self, sign: str, a: Any, b: Any) -> Any:
        if sign in ("and", "or"):
            a, b = self._truth(a), self._truth(b)
        elif sign == "**" and (is_symbolic(b) or not 0 <= b <= 64):
            self._refuse("a power is a number from 0 to 64")
        elif sign in ("//", "%") and (can_divide := b != 0) is not True:
            guard(can_divide) if can_divide is not False else self._refuse("it divides by 0")
        return self._limited(_BINARY[sign][1](a, b))

    def _truth(self, value: Any) -> Any:
        if type(value) not in (bool, SymBool):
            self._refuse("and, or and not take comparisons")
        return value

    def _limited(self, value: Any) -> Any:
        if type(value) is int and abs(value) > _LARGEST:
            raise TooLargeError(f"{show(self._text)} goes past 2^256")
        return value

    def _expect(self, wanted: str) -> None:
        if (token := self._left.pop()) != wanted:
            advice = "; divide with //" if token == "/" else ""
            self._refuse(f"it has {show(token) if token else 'nothing'} where {wanted or 'its end'} belongs{advice}")

    def _refuse(self, reason: str) -> NoReturn:
        raise InvalidArgumentError(f"{show(self._text)} is not an expression over sizes: {reason}")
