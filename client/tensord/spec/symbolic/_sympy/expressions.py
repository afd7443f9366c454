"""The node types of expressions, the limits on their size, and their terms, bounds and sample values."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import sympy

from tensord.spec.errors import TooLargeError

Expr: TypeAlias = Any
Interval: TypeAlias = tuple[Any, Any]  # Both ends are inclusive, and each is an integer or an infinity.

MAX_TERMS, MAX_CASES, MAX_NODES, MAX_DEPTH = 128, 32, 4000, 40
LARGEST = 2**256
TRUE, FALSE = sympy.true, sympy.false
cached = functools.lru_cache(maxsize=1 << 14)


class Atom(sympy.Expr):  # type: ignore[misc]
    __slots__ = ()
    is_commutative, is_number = True, False


class Variable(Atom):
    """A symbol. Its `args` are its name, its lowest value and its highest value."""


class Quotient(Atom):
    """`a // b`."""


class Remainder(Atom):
    """`a % b`."""


class Minimum(Atom):
    """`min(*args)`."""


class Maximum(Atom):
    """`max(*args)`."""


class Choice(Atom):
    """`first if condition else second`, with the `args` condition, first and second."""


class InIntervals(sympy.Basic):  # type: ignore[misc]
    """The condition that a polynomial with no constant term, `args[0]`, lies in one of some intervals.

    The other `args` are the ends of those intervals.
    """


class AllOf(sympy.Basic):  # type: ignore[misc]
    """The `and` of the conditions in `args`."""


class AnyOf(sympy.Basic):  # type: ignore[misc]
    """The `or` of the conditions in `args`."""


def number(value: float) -> Expr:
    """Convert an integer or an infinity to SymPy."""
    if isinstance(value, int):
        return sympy.Integer(value)
    return sympy.oo if value > 0 else -sympy.oo


def to_python(end: Expr) -> Any:
    return int(end) if end.is_Integer else float(end)


def variable(name: str, low: int = 0, high: float = math.inf) -> Expr:
    return Variable(sympy.Symbol(name), number(low), number(high))


def intervals_of(condition: Expr) -> list[Interval]:
    ends = [to_python(end) for end in condition.args[1:]]
    return list(zip(ends[::2], ends[1::2], strict=True))


def add_all(parts: Iterable[Expr]) -> Expr:
    return sympy.Add(*parts)


@cached
def product(a: Expr, b: Expr) -> Expr:
    left, right = sympy.Add.make_args(a), sympy.Add.make_args(b)
    if len(left) * len(right) > MAX_TERMS:
        raise too_large()
    return add_all([x * y for x in left for y in right])


@cached
def terms(e: Expr) -> dict[Expr, int]:
    """Map each monomial of a polynomial to its coefficient. The monomial of the constant term is 1."""
    return {monomial: int(factor) for factor, monomial in [term.as_coeff_Mul() for term in sympy.Add.make_args(e)]}


@cached
def powers(monomial: Expr) -> dict[Expr, int]:
    """Map each atom of a monomial to its exponent."""
    pairs = [factor.as_base_exp() for factor in sympy.Mul.make_args(monomial) if not factor.is_Integer]
    return {atom: int(power) for atom, power in pairs}


@cached
def atoms(e: Expr) -> tuple[Expr, ...]:
    """Return the atoms of a polynomial, but not those that are nested inside other atoms."""
    return tuple({atom: None for monomial in terms(e) for atom in powers(monomial)})


@cached
def variables(e: Expr) -> frozenset[Expr]:
    return frozenset([e]) if type(e) is Variable else frozenset().union(*map(variables, e.args))


def replace_atoms(e: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """Return the polynomial with `replace(atom)` in place of each atom."""
    return add_all(
        functools.reduce(
            product, [replace(a) for a, power in powers(monomial).items() for _ in range(power)], number(k)
        )
        for monomial, k in terms(e).items()
    )


@cached
def _measure(e: Expr) -> tuple[int, int]:
    """Return the number of nodes in the printed form of an expression, and their depth."""
    if e.is_Integer and abs(int(e)) > LARGEST:
        raise too_large()
    if type(e) is Variable:
        return 1, 1
    parts = [_measure(part) for part in e.args]
    if e.is_Pow:
        repeats = int(e.exp)
    elif type(e) is InIntervals:
        repeats = len(e.args) // 2
    else:
        repeats = 2 if type(e) is Choice else 1
    return 1 + repeats * sum([nodes for nodes, _ in parts]), 1 + max([depth for _, depth in parts], default=0)


def check_complexity(e: Expr) -> Expr:
    nodes, depth = _measure(e)
    if nodes > MAX_NODES or depth > MAX_DEPTH or (e.is_Add and len(e.args) > MAX_TERMS):
        raise too_large()
    return e


def too_large() -> TooLargeError:
    return TooLargeError(
        f"a symbolic size may have {MAX_TERMS} terms, {MAX_CASES} cases in one min, max, and or or, and {MAX_NODES} "
        f"parts, {MAX_DEPTH} deep, with numbers up to 2^256; give some sizes as numbers"
    )


@cached
def bounds(e: Expr) -> Interval:
    """Return an interval that contains every possible value of the expression."""
    low, high = _bounds(e)
    return -math.inf if low < -LARGEST else min(low, LARGEST), math.inf if high > LARGEST else max(high, -LARGEST)


def _bounds(e: Expr) -> Interval:
    kind = type(e)
    if e.is_Integer:
        return int(e), int(e)
    if kind is Variable:
        return to_python(e.args[1]), to_python(e.args[2])
    if e.is_Mul:
        return _multiply_intervals(bounds(e.args[0]), bounds(sympy.Mul(*e.args[1:])))
    if e.is_Pow:
        half = int(e.exp) // 2
        return _multiply_intervals(bounds(e.base**half), bounds(e.base ** (int(e.exp) - half)))
    lows, highs = zip(*map(bounds, e.args[1:] if kind is Choice else e.args), strict=True)
    if e.is_Add:
        return sum(lows), sum(highs)
    if kind in (Minimum, Maximum, Choice):
        return (max if kind is Maximum else min)(lows), (min if kind is Minimum else max)(highs)
    if lows[1] < 0:
        return -math.inf, math.inf
    min_divisor = max(lows[1], 1)  # A guard rules out a divisor of 0.
    if kind is Remainder:
        return 0, max(min(highs[1] - 1, highs[0] if lows[0] >= 0 else math.inf), 0)
    return min(lows[0], 0), highs[0] if math.isinf(highs[0]) else max(highs[0], 0) // min_divisor


def _multiply_intervals(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


@cached
def sample_value(e: Expr, at: int) -> Any:
    """Evaluate the expression with each symbol as close to `at` as its range allows. Division by 0 gives 0.

    A negative `at` is instead a seed, which gives each symbol a pseudo-random value.
    """
    kind = type(e)
    if e.is_Integer:
        return int(e)
    if kind is Variable:
        low, high = bounds(e)
        target = at if at >= 0 else 3 ** (zlib.crc32(f"{e.args[0].name}{at}".encode()) % 7) - 1
        return max(low, min(target, high))
    if kind is InIntervals:
        return any(low <= sample_value(e.args[0], at) <= high for low, high in intervals_of(e))
    parts = [sample_value(part, at) for part in e.args]
    if kind in (Quotient, Remainder):
        return divmod(parts[0], parts[1])[kind is Remainder] if parts[1] else 0
    if kind is Choice:
        return parts[1] if parts[0] else parts[2]
    return parts[0] ** parts[1] if e.is_Pow else _REDUCERS[kind](parts)


_REDUCERS: dict[type, Any] = {sympy.Add: sum, sympy.Mul: math.prod, Minimum: min, Maximum: max, AllOf: all, AnyOf: any}
