"""Conditions. A comparison is the set of values that a polynomial may have, so those of one polynomial merge."""

import functools
import math
from collections.abc import Iterable

from tensord.spec.symbolic._sympy.expressions import (
    FALSE,
    MAX_CASES,
    TRUE,
    Every,
    Expr,
    Least,
    Most,
    Some,
    Span,
    Variable,
    Within,
    atoms,
    bounds,
    cached,
    number,
    powers,
    spans_of,
    terms,
    too_large,
    total,
)
from tensord.spec.symbolic._sympy.printer import in_order, text
from tensord.spec.symbolic._sympy.proofs import is_never_negative, linear_in


def _complement(spans: list[Span]) -> list[Span]:
    ends = [-math.inf, *[end for low, high in spans for end in (low - 1, high + 1)], math.inf]
    return [(low, high) for low, high in zip(ends[::2], ends[1::2], strict=True) if high > -math.inf and low < math.inf]


def _common(a: list[Span], b: list[Span]) -> list[Span]:
    overlaps = [(max(x[0], y[0]), min(x[1], y[1])) for x in a for y in b]
    return [(low, high) for low, high in overlaps if low <= high]


def _within(e: Expr, spans: list[Span]) -> Expr:
    """A span that reaches the polynomial's own bound is left open there."""
    least, most = bounds(e)
    spans = _common(spans, [(least, most)])
    ends = [end for a, b in spans for end in (-math.inf if a == least else a, math.inf if b == most else b)]
    return FALSE if not ends else TRUE if ends == [-math.inf, math.inf] else Within(e, *map(number, ends))


def _compared(e: Expr, *, is_equality: bool) -> Expr:
    constant, rest = e.as_coeff_Add()
    scale = math.gcd(*terms(rest).values()) * (1 if in_order(rest)[0][1] > 0 else -1)
    end, left = divmod(-int(constant), scale)
    if is_equality:
        return FALSE if left else _within(rest / scale, [(end, end)])
    return _within(rest / scale, [(end + bool(left), math.inf) if scale > 0 else (-math.inf, end)])


@cached
def at_least_zero(e: Expr) -> Expr:
    if is_never_negative(e):
        return TRUE
    if is_never_negative(-e - 1):
        return FALSE
    compound = [atom for atom in atoms(e) if type(atom) is not Variable]
    if len(compound) == 1 and type(atom := compound[0]) in (Least, Most) and len(atom.args) == 2:
        line = linear_in(e, atom)
        if line and line[0].is_Integer:
            join = every if (line[0] > 0) == (type(atom) is Least) else some
            return join(at_least_zero(line[0] * case + line[1]) for case in atom.args)
    found = _compared(e, is_equality=False)
    if type(found) is Within and len(terms(whole := found.args[0])) == 1 and whole not in (factors := atoms(whole)):
        is_zero_test = spans_of(found) in ([(1, math.inf)], [(-math.inf, 0)])
        if is_zero_test and all(bounds(factor)[0] >= 0 for factor in factors):
            is_positive = every(at_least_zero(factor - 1) for factor in factors)
            return is_positive if spans_of(found)[0][0] == 1 else negated(is_positive)
    return found


@cached
def zero(e: Expr) -> Expr:
    if is_never_negative(e):
        return at_least_zero(-e)
    if is_never_negative(-e):
        return at_least_zero(e)
    for atom in atoms(e) if len(atoms(e)) <= 8 else ():
        if atom != e and all(atom in powers(monomial) for monomial in terms(e)):
            lowest = atom ** min(powers(monomial)[atom] for monomial in terms(e))
            return some([zero(atom), zero(total(k * (monomial / lowest) for monomial, k in terms(e).items()))])
    found = _compared(e, is_equality=True)
    is_one = type(found) is Within and spans_of(found) == [(1, 1)] and found.args[0].is_Mul
    if is_one and all(bounds(factor)[0] >= 0 for factor in atoms(e)):
        return every(zero(factor - 1) for factor in atoms(e))
    return found


@cached
def negated(condition: Expr) -> Expr:
    if type(condition) is Within:
        return _within(condition.args[0], _complement(spans_of(condition)))
    if type(condition) in (Every, Some):
        dual = Some if type(condition) is Every else Every
        return dual(*sorted(map(negated, condition.args), key=text))
    return FALSE if condition is TRUE else TRUE


def every(conditions: Iterable[Expr]) -> Expr:
    return _every(frozenset(conditions))


def some(conditions: Iterable[Expr]) -> Expr:
    return negated(every(map(negated, conditions)))


@cached
def _every(conditions: frozenset[Expr]) -> Expr:
    parts = {part for given in conditions for part in (given.args if type(given) is Every else [given])} - {TRUE}
    if len(parts) > MAX_CASES:
        raise too_large()
    known: dict[Expr, list[Span]] = {}
    for part in parts:
        if type(part) is Within:
            known[part.args[0]] = _common(known.get(part.args[0], [(-math.inf, math.inf)]), spans_of(part))
    others = {part for part in parts if type(part) is not Within}
    narrowed = {
        some(map(functools.partial(_given, known), part.args)) if _meets(part, known) else part for part in others
    }
    parts = {_within(e, spans) for e, spans in known.items()} | narrowed
    if FALSE in parts:
        return FALSE
    if narrowed != others:
        return every(parts)
    return TRUE if not parts else parts.pop() if len(parts) == 1 else Every(*sorted(parts, key=text))


def _meets(alternatives: Expr, known: dict[Expr, list[Span]]) -> bool:
    return any(_given(known, part) in (TRUE, FALSE) for part in alternatives.args)


def _given(known: dict[Expr, list[Span]], condition: Expr) -> Expr:
    if type(condition) is not Within or (spans := known.get(condition.args[0])) is None:
        return condition
    left = _common(spans, spans_of(condition))
    return TRUE if left == spans else condition if left else FALSE
