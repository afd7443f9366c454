"""The kinds of expression, their limits, and what can be read off them: terms, bounds and values."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import sympy

from tensord.spec.errors import TooLargeError

Expr: TypeAlias = Any
Span: TypeAlias = tuple[Any, Any]  # both ends are in it; each is an integer or an infinity

MAX_TERMS, MAX_CASES, MAX_NODES, MAX_DEPTH = 128, 32, 4000, 40
LARGEST = 2**256
TRUE, FALSE = sympy.true, sympy.false
cached = functools.lru_cache(maxsize=1 << 14)


class Atom(sympy.Expr):  # type: ignore[misc]
    __slots__ = ()
    is_commutative, is_number = True, False


class Variable(Atom):
    """A symbol, and the least and the most that it can be."""


class Quotient(Atom):
    """`a // b`."""


class Remainder(Atom):
    """`a % b`."""


class Least(Atom):
    """`min`."""


class Most(Atom):
    """`max`."""


class Choice(Atom):
    """A condition, the value where it holds, and the value elsewhere."""


class Within(sympy.Basic):  # type: ignore[misc]
    """A polynomial with no constant, and the ends of the spans that it lies in."""


class Every(sympy.Basic):  # type: ignore[misc]
    """`and`."""


class Some(sympy.Basic):  # type: ignore[misc]
    """`or`."""


def number(value: float) -> Expr:
    return sympy.Integer(value) if isinstance(value, int) else sympy.oo if value > 0 else -sympy.oo


def plain(end: Expr) -> Any:
    return int(end) if end.is_Integer else float(end)


def variable(name: str, low: int = 0, high: float = math.inf) -> Expr:
    return Variable(sympy.Symbol(name), number(low), number(high))


def spans_of(condition: Expr) -> list[Span]:
    ends = [plain(end) for end in condition.args[1:]]
    return list(zip(ends[::2], ends[1::2], strict=True))


def total(parts: Iterable[Expr]) -> Expr:
    return sympy.Add(*parts)


@cached
def product(a: Expr, b: Expr) -> Expr:
    left, right = sympy.Add.make_args(a), sympy.Add.make_args(b)
    if len(left) * len(right) > MAX_TERMS:
        raise too_large()
    return total([x * y for x in left for y in right])


@cached
def terms(e: Expr) -> dict[Expr, int]:
    """Each monomial with its coefficient. The constant's monomial is 1."""
    return {monomial: int(factor) for factor, monomial in [term.as_coeff_Mul() for term in sympy.Add.make_args(e)]}


@cached
def powers(monomial: Expr) -> dict[Expr, int]:
    pairs = [factor.as_base_exp() for factor in sympy.Mul.make_args(monomial) if not factor.is_Integer]
    return {atom: int(power) for atom, power in pairs}


@cached
def atoms(e: Expr) -> tuple[Expr, ...]:
    """Those that the polynomial is in, and not those inside them."""
    return tuple({atom: None for monomial in terms(e) for atom in powers(monomial)})


@cached
def variables(e: Expr) -> frozenset[Expr]:
    return frozenset([e]) if type(e) is Variable else frozenset().union(*map(variables, e.args))


def rebuilt(e: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """The polynomial in other atoms."""
    return total(
        functools.reduce(
            product, [replace(a) for a, power in powers(monomial).items() for _ in range(power)], number(k)
        )
        for monomial, k in terms(e).items()
    )


@cached
def _measure(e: Expr) -> tuple[int, int]:
    """How many nodes its text has, and how deep they lie."""
    if e.is_Integer and abs(int(e)) > LARGEST:
        raise too_large()
    if type(e) is Variable:
        return 1, 1
    parts = [_measure(part) for part in e.args]
    repeats = int(e.exp) if e.is_Pow else 2 if type(e) is Choice else len(e.args) // 2 if type(e) is Within else 1
    return 1 + repeats * sum([nodes for nodes, _ in parts]), 1 + max([depth for _, depth in parts], default=0)


def limited(e: Expr) -> Expr:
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
def bounds(e: Expr) -> Span:
    low, high = _bounds(e)
    return -math.inf if low < -LARGEST else min(low, LARGEST), math.inf if high > LARGEST else max(high, -LARGEST)


def _bounds(e: Expr) -> Span:
    kind = type(e)
    if e.is_Integer:
        return int(e), int(e)
    if kind is Variable:
        return plain(e.args[1]), plain(e.args[2])
    if e.is_Mul:
        return _multiplied(bounds(e.args[0]), bounds(sympy.Mul(*e.args[1:])))
    if e.is_Pow:
        half = int(e.exp) // 2
        return _multiplied(bounds(e.base**half), bounds(e.base ** (int(e.exp) - half)))
    lows, highs = zip(*map(bounds, e.args[kind is Choice :]), strict=True)
    if e.is_Add:
        return sum(lows), sum(highs)
    if kind in (Least, Most, Choice):
        return (max if kind is Most else min)(lows), (min if kind is Least else max)(highs)
    if lows[1] < 0:
        return -math.inf, math.inf
    least = max(lows[1], 1)  # there is a guard against dividing by 0
    if kind is Remainder:
        return 0, max(min(highs[1] - 1, highs[0] if lows[0] >= 0 else math.inf), 0)
    return min(lows[0], 0), highs[0] if math.isinf(highs[0]) else max(highs[0], 0) // least


def _multiplied(a: Span, b: Span) -> Span:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


@cached
def sampled(e: Expr, at: int) -> Any:
    """Its value with each symbol as near to `at` as it can be, or scattered if that is negative. `x // 0` is 0."""
    kind = type(e)
    if e.is_Integer:
        return int(e)
    if kind is Variable:
        low, high = bounds(e)
        return max(low, min(at if at >= 0 else 3 ** (zlib.crc32(f"{e.args[0].name}{at}".encode()) % 7) - 1, high))
    if kind is Within:
        return any(low <= sampled(e.args[0], at) <= high for low, high in spans_of(e))
    parts = [sampled(part, at) for part in e.args]
    if kind in (Quotient, Remainder):
        return divmod(parts[0], parts[1])[kind is Remainder] if parts[1] else 0
    if kind is Choice:
        return parts[1] if parts[0] else parts[2]
    return parts[0] ** parts[1] if e.is_Pow else _JOINS[kind](parts)


_JOINS: dict[type, Any] = {sympy.Add: sum, sympy.Mul: math.prod, Least: min, Most: max, Every: all, Some: any}
