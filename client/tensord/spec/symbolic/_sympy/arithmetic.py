"""The operations that are not a polynomial's, each of which makes an atom only if it must; and substitution."""

import math
from collections.abc import Iterable

import sympy

from tensord.spec.symbolic._sympy import logic
from tensord.spec.symbolic._sympy.expressions import (
    FALSE,
    MAX_CASES,
    TRUE,
    Choice,
    Every,
    Expr,
    Least,
    Most,
    Quotient,
    Remainder,
    Some,
    Variable,
    Within,
    atoms,
    bounds,
    cached,
    number,
    product,
    rebuilt,
    spans_of,
    terms,
    too_large,
    total,
)
from tensord.spec.symbolic._sympy.printer import text
from tensord.spec.symbolic._sympy.proofs import is_never_negative, linear_in


@cached
def divided(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's `divmod`, wherever `b` is not 0."""
    if b == 0:
        raise ZeroDivisionError
    if b.is_Integer and b < 0:
        quotient, remainder = divided(-a, -b)
        return quotient, -remainder
    if b.is_Integer:
        whole = total(k // b * monomial for monomial, k in terms(a).items() if monomial == 1 or not k % b)
    else:
        whole = _exact_quotient(a, b)
    left = a - product(whole, b)
    if left == 0 or (is_never_negative(left) and is_never_negative(b - 1 - left)):
        return whole, left
    common = math.gcd(*terms(left).values(), *terms(b).values())
    return whole + _quotient(left / common, b / common), common * Remainder(left / common, b / common)


def _quotient(a: Expr, b: Expr) -> Expr:
    """Kept flat where `b` is a number, so that a size halved by layer after layer grows no deeper."""
    if not b.is_Integer:
        return Quotient(a, b)
    extremes = [type(atom) for atom in atoms(a) if type(atom) in (Most, Least)]
    if len(extremes) == 1 and len(cases := _cases(extremes[0], a)) > 1:  # more would multiply the cases
        return extreme(extremes[0], [divided(case, b)[0] for case in cases])
    for atom in atoms(a):
        if type(atom) is Quotient and atom.args[1].is_Integer and (line := linear_in(a, atom)) and line[0] == 1:
            top, divisor = atom.args
            return divided(top + divisor * line[1], divisor * b)[0]
    return Quotient(a, b)


def _exact_quotient(a: Expr, b: Expr) -> Expr:
    """Or 0. SymPy's sparse polynomials do the long division."""
    generators = sorted({*atoms(a), *atoms(b)}, key=text)
    if len(generators) > 8 or a == 0:
        return number(0)
    ring = sympy.ring([sympy.Symbol(f"g{n}") for n in range(len(generators))], sympy.ZZ)[0]
    degrees = [[[m.as_powers_dict().get(g, 0) for g in generators] for m in terms(e)] for e in (a, b)]
    if max(map(sum, degrees[0])) > 12:
        return number(0)
    top, bottom = (
        ring.from_dict({tuple(map(int, key)): k for key, k in zip(keys, terms(e).values(), strict=True)})
        for keys, e in zip(degrees, (a, b), strict=True)
    )
    quotient, remainder = top.div(bottom)
    return number(0) if remainder else quotient.as_expr(*generators)


def extreme(kind: type, parts: Iterable[Expr]) -> Expr:
    return _extreme(kind, frozenset(parts))


@cached
def _extreme(kind: type, given: frozenset[Expr]) -> Expr:
    sign = 1 if kind is Most else -1
    if len(given) > MAX_CASES:
        raise too_large()
    kept: list[Expr] = []
    for part in sorted({case for e in given for case in _cases(kind, e)}, key=lambda e: (len(text(e)), text(e))):
        if not any(is_never_negative(sign * (other - part)) for other in kept):
            kept = [other for other in kept if not is_never_negative(sign * (part - other))] + [part]
    return kept[0] if len(kept) == 1 else kind(*sorted(kept, key=lambda e: (e.is_Integer, text(e))))


def ceiling(e: Expr, most_cases: int) -> Expr:
    """At least `e`. A `max` of more cases than these becomes one polynomial, with the largest of each term."""
    if type(e) is not Most or len(e.args) <= most_cases:
        return e
    monomials = {monomial for case in e.args for monomial in terms(case)}
    if any(bounds(monomial)[0] < 0 for monomial in monomials):
        return e
    return total(max(terms(case).get(monomial, 0) for case in e.args) * monomial for monomial in monomials)


def _cases(kind: type, e: Expr) -> list[Expr]:
    """What `e` is the extreme of: `max(a, b) + 1` is that of `a + 1` and `b + 1`."""
    for atom in atoms(e):
        line = linear_in(e, atom) if type(atom) in (Least, Most) else None
        if line and line[0].is_Integer and (line[0] > 0) == (type(atom) is kind):
            return [line[0] * case + line[1] for case in atom.args]
    return [e]


def chosen(condition: Expr, first: Expr, second: Expr) -> Expr:
    if condition is TRUE or first == second:
        return first
    return second if condition is FALSE else Choice(condition, first, second)


@cached
def substituted(e: Expr, values: frozenset[tuple[Expr, Expr]]) -> Expr:
    """With other expressions for some variables, simplified again."""
    kind = type(e)
    if kind is Variable:
        return dict(values).get(e, e)
    if kind is Within:
        whole = substituted(e.args[0], values)
        return logic.some(_between(whole, *span) for span in spans_of(e))
    if kind not in (Every, Some, Least, Most, Choice, Quotient, Remainder):
        return rebuilt(e, lambda atom: substituted(atom, values))
    parts = [substituted(part, values) for part in e.args]
    if kind in (Every, Some):
        return (logic.every if kind is Every else logic.some)(parts)
    if kind in (Least, Most):
        return extreme(kind, parts)
    return chosen(*parts) if kind is Choice else divided(*parts)[kind is Remainder]


def _between(e: Expr, low: float, high: float) -> Expr:
    if low == high:
        return logic.zero(e - low)
    sides = [(1, low), (-1, high)]
    return logic.every(logic.at_least_zero(sign * (e - end)) for sign, end in sides if abs(end) != math.inf)
