"""`SymInt` and `SymBool`. Whatever comes out constant is a plain `int` or `bool` again."""

import functools
import keyword
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from tensord.spec.errors import InvalidArgumentError, show

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_NOT_NAMES = frozenset(("min", "max", "NaN", "Infinity", *keyword.kwlist))
_ALGEBRA = "tensord.spec.symbolic._sympy.arithmetic"


class UndecidedError(InvalidArgumentError):
    """Something needs the value of a symbol."""


@functools.cache
def algebra() -> Any:
    from tensord.spec.symbolic._sympy import (
        arithmetic,  # SymPy is slow to import
        expressions,  # SymPy is slow to import
        logic,  # SymPy is slow to import
        printer,  # SymPy is slow to import
    )

    return SimpleNamespace(**vars(expressions) | vars(printer) | vars(logic) | vars(arithmetic))


def symbols_in_use() -> bool:
    """Until then, nothing can be symbolic."""
    return _ALGEBRA in sys.modules


def validate_symbol_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)) or name in _NOT_NAMES:
        raise InvalidArgumentError(
            f"{show(name)} cannot name a symbol; use up to 64 ASCII letters, digits and _, other than min, max, NaN, "
            "Infinity and Python's keywords"
        )
    return name


def symbol(name: str) -> Any:
    """Any size from 0 up."""
    return SymInt(algebra().variable(validate_symbol_name(name)))


def wrapped(e: Any) -> Any:
    a = algebra()
    if e is a.TRUE or e is a.FALSE:
        return e is a.TRUE
    a.limited(e)
    return int(e) if e.is_Integer else SymBool(e) if type(e) in (a.Within, a.Every, a.Some) else SymInt(e)


def integer_of(value: Any) -> Any:
    """The expression of a size. A truth counts as 1 or 0."""
    a = algebra()
    if type(value) is SymBool:
        return a.chosen(value.expression, a.number(1), a.number(0))
    return value.expression if type(value) is SymInt else a.number(int(value))


def _operator(compute: Callable[[Any, Any, Any], Any], *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, float | complex):
            self._refuse("arithmetic with a float")
        if not isinstance(other, int | _Symbolic | np.integer):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return wrapped(compute(algebra(), *map(integer_of, operands)))

    return method


def _both_ways(compute: Callable[[Any, Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], ...]:
    return _operator(compute), _operator(compute, reflected=True)


class _Symbolic:
    __slots__ = ("expression",)
    __array_ufunc__ = None  # NumPy's scalars then leave an operator to us

    def __init__(self, expression: Any) -> None:
        self.expression = expression

    def __hash__(self) -> int:
        # On a collision a set compares its keys, which cannot be decided. And in SymPy, -1 and -2 share a hash.
        return hash(repr(self))

    def __repr__(self) -> str:
        return str(algebra().text(self.expression))

    def _refuse(self, what: str) -> NoReturn:
        raise UndecidedError(f"{show(self)} is symbolic, and {what} needs its value; give that size as a number")

    __add__, __radd__ = _both_ways(lambda _, x, y: x + y)
    __sub__, __rsub__ = _both_ways(lambda _, x, y: x - y)
    __mul__, __rmul__ = _both_ways(lambda a, x, y: a.product(x, y))
    __floordiv__, __rfloordiv__ = _both_ways(lambda a, x, y: a.divided(x, y)[0])
    __mod__, __rmod__ = _both_ways(lambda a, x, y: a.divided(x, y)[1])
    __eq__ = _operator(lambda a, x, y: a.zero(x - y))
    __ne__ = _operator(lambda a, x, y: a.negated(a.zero(x - y)))
    __ge__, __le__ = _both_ways(lambda a, x, y: a.at_least_zero(x - y))
    __gt__, __lt__ = _both_ways(lambda a, x, y: a.at_least_zero(x - y - 1))

    def __neg__(self) -> Any:
        return 0 - self

    def __pow__(self, power: Any) -> Any:
        if type(power) is not int or not 0 <= power <= 64:
            self._refuse("a power other than 0 to 64")
        return functools.reduce(lambda product, _: product * self, range(power), 1)

    def __truediv__(self, other: Any) -> Any:
        return self._refuse("/, unlike //,") if isinstance(other, int | float | _Symbolic) else NotImplemented

    __rtruediv__ = __truediv__

    def __index__(self) -> int:
        self._refuse("a plain number, such as that of len() or range(),")


class SymInt(_Symbolic):
    """A size that is an expression over symbols. It has the operators of `int`, and prints as Python."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __abs__(self) -> Any:
        return extreme("Most", self, -self)


class SymBool(_Symbolic):
    """A comparison of sizes that depends on their symbols. It has `&`, `|` and `~`, and cannot be branched on."""

    __slots__ = ()

    def __bool__(self) -> bool:
        self._refuse("a branch")

    def __and__(self, other: Any) -> Any:
        return _joined("every", self, other)

    def __or__(self, other: Any) -> Any:
        return _joined("some", self, other)

    def __invert__(self) -> Any:
        return wrapped(algebra().negated(self.expression))

    __rand__, __ror__ = __and__, __or__


def _joined(how: str, a: SymBool, b: Any) -> Any:
    if type(b) is bool:
        return a if b == (how == "every") else b
    return wrapped(getattr(algebra(), how)([a.expression, b.expression])) if type(b) is SymBool else NotImplemented


def is_symbolic(*values: object) -> bool:
    return any(isinstance(value, _Symbolic) for value in values)


def extreme(kind: str, *sizes: Any) -> Any:
    """`kind` is Least or Most."""
    if not is_symbolic(*sizes):
        return (min if kind == "Least" else max)(sizes)
    return wrapped(algebra().extreme(getattr(algebra(), kind), map(integer_of, sizes)))


def upper_bound(size: Any, most_cases: int) -> Any:
    return wrapped(algebra().ceiling(size.expression, most_cases)) if type(size) is SymInt else size


def chosen(condition: SymBool, first: Any, second: Any) -> Any:
    return wrapped(algebra().chosen(condition.expression, integer_of(first), integer_of(second)))


def size_hint(value: Any) -> Any:
    """What a size or a truth is where the symbols are large."""
    return algebra().sampled(value.expression, (1 << 20) + 7) if isinstance(value, _Symbolic) else value
