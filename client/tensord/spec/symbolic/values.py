"""`SymInt` and `SymBool`. An operation whose result is constant returns a plain `int` or `bool`."""

import functools
import keyword
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from tensord.spec.errors import InvalidArgumentError, show

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_RESERVED_NAMES = frozenset(("min", "max", "NaN", "Infinity", *keyword.kwlist))
_ALGEBRA = "tensord.spec.symbolic._sympy.arithmetic"

# If this is set, a branch on a symbolic condition calls it for the answer, and it must guard that answer.
branch_decider: ContextVar[Callable[["SymBool"], bool] | None] = ContextVar("branch decider", default=None)


class UndecidedError(InvalidArgumentError):
    """An operation needs the value of a symbol."""


@functools.cache
def algebra() -> Any:
    """Return the names of the `_sympy` modules in one namespace. They are imported late, since SymPy is slow."""
    from tensord.spec.symbolic._sympy import arithmetic, expressions, logic, printer

    return SimpleNamespace(**vars(expressions) | vars(printer) | vars(logic) | vars(arithmetic))


def symbols_in_use() -> bool:
    """Return whether this process has created a symbol. Until it has, no size can be symbolic."""
    return _ALGEBRA in sys.modules


def validate_symbol_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)) or name in _RESERVED_NAMES:
        raise InvalidArgumentError(
            f"{show(name)} cannot name a symbol; use up to 64 ASCII letters, digits and _, other than min, max, NaN, "
            "Infinity and Python's keywords"
        )
    return name


def symbol(name: str) -> Any:
    """Return a symbolic size, which stands for any non-negative integer."""
    return SymInt(algebra().variable(validate_symbol_name(name)))


def from_sympy(e: Any) -> Any:
    """Convert a SymPy expression to a `SymInt` or a `SymBool`, or to an `int` or a `bool` if it is constant."""
    a = algebra()
    if e is a.TRUE or e is a.FALSE:
        return e is a.TRUE
    a.check_complexity(e)
    if e.is_Integer:
        return int(e)
    return SymBool(e) if type(e) in (a.InIntervals, a.AllOf, a.AnyOf) else SymInt(e)


def to_sympy(value: Any) -> Any:
    """Convert a size to a SymPy expression. A condition becomes 1 or 0."""
    a = algebra()
    if type(value) is SymBool:
        return a.where(value.expression, a.number(1), a.number(0))
    return value.expression if type(value) is SymInt else a.number(int(value))


def _operator(compute: Callable[[Any, Any, Any], Any], *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    """Build an operator method from `compute`, which takes `algebra()` and the expressions of the two operands."""

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, float | complex):
            self._raise_undecided("arithmetic with a float")
        if not isinstance(other, int | _Symbolic | np.integer):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return from_sympy(compute(algebra(), *map(to_sympy, operands)))

    return method


def _operator_pair(compute: Callable[[Any, Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], ...]:
    return _operator(compute), _operator(compute, reflected=True)


class _Symbolic:
    __slots__ = ("expression",)
    __array_ufunc__ = None  # This makes NumPy's scalars defer to our reflected operators.

    def __init__(self, expression: Any) -> None:
        self.expression = expression

    def __hash__(self) -> int:
        # Collisions must be rare, because a set then compares its keys, which raises UndecidedError. SymPy's hash will
        # not do, since it is the same for -1 and -2.
        return hash(repr(self))

    def __repr__(self) -> str:
        return str(algebra().to_text(self.expression))

    def _raise_undecided(self, what: str) -> NoReturn:
        raise UndecidedError(f"{show(self)} is symbolic, and {what} needs its value; give that size as a number")

    __add__, __radd__ = _operator_pair(lambda _, x, y: x + y)
    __sub__, __rsub__ = _operator_pair(lambda _, x, y: x - y)
    __mul__, __rmul__ = _operator_pair(lambda a, x, y: a.product(x, y))
    __floordiv__, __rfloordiv__ = _operator_pair(lambda a, x, y: a.floor_divmod(x, y)[0])
    __mod__, __rmod__ = _operator_pair(lambda a, x, y: a.floor_divmod(x, y)[1])
    __eq__ = _operator(lambda a, x, y: a.equals_zero(x - y))
    __ne__ = _operator(lambda a, x, y: a.negate(a.equals_zero(x - y)))
    __ge__, __le__ = _operator_pair(lambda a, x, y: a.at_least_zero(x - y))
    __gt__, __lt__ = _operator_pair(lambda a, x, y: a.at_least_zero(x - y - 1))

    def __neg__(self) -> Any:
        return 0 - self

    def __pow__(self, power: Any) -> Any:
        if type(power) is not int or not 0 <= power <= 64:
            self._raise_undecided("a power other than 0 to 64")
        return functools.reduce(lambda product, _: product * self, range(power), 1)

    def __truediv__(self, other: Any) -> Any:
        return self._raise_undecided("/, unlike //,") if isinstance(other, int | float | _Symbolic) else NotImplemented

    __rtruediv__ = __truediv__

    def __index__(self) -> int:
        self._raise_undecided("a plain number, such as that of len() or range(),")


class SymInt(_Symbolic):
    """A size that is an expression over symbols. It has the operators of `int`, and prints as Python."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __abs__(self) -> Any:
        return sym_max(self, -self)


class SymBool(_Symbolic):
    """A comparison of sizes that depends on their symbols. It has `&`, `|` and `~`, and cannot be branched on."""

    __slots__ = ()

    def __bool__(self) -> bool:
        if (decide := branch_decider.get()) is None:
            self._raise_undecided("a branch")
        return decide(self)

    def __and__(self, other: Any) -> Any:
        return _combine("all_of", self, other)

    def __or__(self, other: Any) -> Any:
        return _combine("any_of", self, other)

    def __invert__(self) -> Any:
        return from_sympy(algebra().negate(self.expression))

    __rand__, __ror__ = __and__, __or__


def _combine(function: str, a: SymBool, b: Any) -> Any:
    if type(b) is bool:
        return a if b == (function == "all_of") else b
    return (
        from_sympy(getattr(algebra(), function)([a.expression, b.expression])) if type(b) is SymBool else NotImplemented
    )


def is_symbolic(*values: object) -> bool:
    return any(isinstance(value, _Symbolic) for value in values)


def sym_min(*sizes: Any) -> Any:
    return from_sympy(algebra().extreme(algebra().Minimum, map(to_sympy, sizes))) if is_symbolic(*sizes) else min(sizes)


def sym_max(*sizes: Any) -> Any:
    return from_sympy(algebra().extreme(algebra().Maximum, map(to_sympy, sizes))) if is_symbolic(*sizes) else max(sizes)


def upper_bound(size: Any, max_cases: int) -> Any:
    """Return a size that is at least `size`. A `max` of more than `max_cases` operands is replaced by a polynomial."""
    return from_sympy(algebra().upper_bound(size.expression, max_cases)) if type(size) is SymInt else size


def sym_where(condition: SymBool, first: Any, second: Any) -> Any:
    return from_sympy(algebra().where(condition.expression, to_sympy(first), to_sympy(second)))


def size_hint(value: Any) -> Any:
    """Return the value of a size or a condition when every symbol is large."""
    return algebra().sample_value(value.expression, (1 << 20) + 7) if isinstance(value, _Symbolic) else value
