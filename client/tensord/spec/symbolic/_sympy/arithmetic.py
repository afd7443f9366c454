"""Division, `min`, `max`, selection and substitution. Each creates an atom only if it cannot simplify the result."""

import math
from collections.abc import Iterable

import sympy

from tensord.spec.symbolic._sympy import logic
from tensord.spec.symbolic._sympy.expressions import (
    FALSE,
    MAX_CASES,
    TRUE,
    AllOf,
    AnyOf,
    Choice,
    Expr,
    InIntervals,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Variable,
    add_all,
    atoms,
    bounds,
    cached,
    intervals_of,
    number,
    product,
    replace_atoms,
    terms,
    too_large,
)
from tensord.spec.symbolic._sympy.printer import to_text
from tensord.spec.symbolic._sympy.proofs import is_never_negative, linear_in


@cached
def floor_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return Python's `divmod(a, b)`, assuming that `b` is not 0."""
    if b == 0:
        raise ZeroDivisionError
    if b.is_Integer and b < 0:
        quotient, remainder = floor_divmod(-a, -b)
        return quotient, -remainder
    if b.is_Integer:
        whole = add_all(k // b * monomial for monomial, k in terms(a).items() if monomial == 1 or not k % b)
    else:
        whole = _exact_quotient(a, b)
    rest = a - product(whole, b)
    if rest == 0 or (is_never_negative(rest) and is_never_negative(b - 1 - rest)):
        return whole, rest
    common = math.gcd(*terms(rest).values(), *terms(b).values())
    return whole + _quotient(rest / common, b / common), common * Remainder(rest / common, b / common)


def _quotient(a: Expr, b: Expr) -> Expr:
    """Return `a // b`. Divisions by constants are merged, so that a size halved by many layers does not nest."""
    if not b.is_Integer:
        return Quotient(a, b)
    extremes = [type(atom) for atom in atoms(a) if type(atom) in (Maximum, Minimum)]
    if len(extremes) == 1 and len(cases := _cases(extremes[0], a)) > 1:  # Several would multiply the cases.
        return extreme(extremes[0], [floor_divmod(case, b)[0] for case in cases])
    for atom in atoms(a):
        if type(atom) is Quotient and atom.args[1].is_Integer and (linear := linear_in(a, atom)) and linear[0] == 1:
            dividend, divisor = atom.args
            return floor_divmod(dividend + divisor * linear[1], divisor * b)[0]
    return Quotient(a, b)


def _exact_quotient(a: Expr, b: Expr) -> Expr:
    """Return `a / b` if the polynomial `b` divides `a`, and 0 if it does not or if they are too large to try."""
    generators = sorted({*atoms(a), *atoms(b)}, key=to_text)
    if len(generators) > 8 or a == 0:
        return number(0)
    ring = sympy.ring([sympy.Symbol(f"g{n}") for n in range(len(generators))], sympy.ZZ)[0]
    degrees = [[[m.as_powers_dict().get(g, 0) for g in generators] for m in terms(e)] for e in (a, b)]
    if max(map(sum, degrees[0])) > 12:
        return number(0)
    dividend, divisor = (
        ring.from_dict({tuple(map(int, key)): k for key, k in zip(keys, terms(e).values(), strict=True)})
        for keys, e in zip(degrees, (a, b), strict=True)
    )
    quotient, remainder = dividend.div(divisor)
    return number(0) if remainder else quotient.as_expr(*generators)


def extreme(kind: type, parts: Iterable[Expr]) -> Expr:
    """Return the minimum or the maximum of `parts`, as `kind` says, without the parts that can never be the result."""
    return _extreme(kind, frozenset(parts))


@cached
def _extreme(kind: type, operands: frozenset[Expr]) -> Expr:
    sign = 1 if kind is Maximum else -1
    if len(operands) > MAX_CASES:
        raise too_large()
    kept: list[Expr] = []
    for part in sorted(
        {case for e in operands for case in _cases(kind, e)}, key=lambda e: (len(to_text(e)), to_text(e))
    ):
        if not any(is_never_negative(sign * (other - part)) for other in kept):
            kept = [other for other in kept if not is_never_negative(sign * (part - other))] + [part]
    return kept[0] if len(kept) == 1 else kind(*sorted(kept, key=lambda e: (e.is_Integer, to_text(e))))


def upper_bound(e: Expr, max_cases: int) -> Expr:
    """Return an upper bound of `e`. A `max` of too many cases becomes a polynomial with the largest coefficients."""
    if type(e) is not Maximum or len(e.args) <= max_cases:
        return e
    monomials = {monomial for case in e.args for monomial in terms(case)}
    if any(bounds(monomial)[0] < 0 for monomial in monomials):
        return e
    return add_all(max(terms(case).get(monomial, 0) for case in e.args) * monomial for monomial in monomials)


def _cases(kind: type, e: Expr) -> list[Expr]:
    """Return the operands of `e` as a `min` or `max`. For example, `max(a, b) + 1` gives `a + 1` and `b + 1`."""
    for atom in atoms(e):
        linear = linear_in(e, atom) if type(atom) in (Minimum, Maximum) else None
        if linear and linear[0].is_Integer and (linear[0] > 0) == (type(atom) is kind):
            return [linear[0] * case + linear[1] for case in atom.args]
    return [e]


def where(condition: Expr, first: Expr, second: Expr) -> Expr:
    if condition is TRUE or first == second:
        return first
    return second if condition is FALSE else Choice(condition, first, second)


@cached
def substitute(e: Expr, values: frozenset[tuple[Expr, Expr]]) -> Expr:
    """Replace variables by the expressions that `values` pairs with them, and simplify the result."""
    kind = type(e)
    if kind is Variable:
        return dict(values).get(e, e)
    if kind is InIntervals:
        polynomial = substitute(e.args[0], values)
        return logic.any_of(_between(polynomial, *interval) for interval in intervals_of(e))
    if kind not in (AllOf, AnyOf, Minimum, Maximum, Choice, Quotient, Remainder):
        return replace_atoms(e, lambda atom: substitute(atom, values))
    parts = [substitute(part, values) for part in e.args]
    if kind in (AllOf, AnyOf):
        return (logic.all_of if kind is AllOf else logic.any_of)(parts)
    if kind in (Minimum, Maximum):
        return extreme(kind, parts)
    return where(*parts) if kind is Choice else floor_divmod(*parts)[kind is Remainder]


def _between(e: Expr, low: float, high: float) -> Expr:
    if low == high:
        return logic.equals_zero(e - low)
    sides = [(1, low), (-1, high)]
    return logic.all_of(logic.at_least_zero(sign * (e - end)) for sign, end in sides if abs(end) != math.inf)
