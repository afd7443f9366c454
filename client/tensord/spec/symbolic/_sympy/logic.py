"""Build and simplify conditions. A comparison is stored as the intervals that a polynomial may lie in.

This lets several comparisons of the same polynomial merge into one.
"""

import functools
import math
from collections.abc import Iterable

from tensord.spec.symbolic._sympy.expressions import (
    FALSE,
    MAX_CASES,
    TRUE,
    AllOf,
    AnyOf,
    Expr,
    InIntervals,
    Interval,
    Maximum,
    Minimum,
    Variable,
    add_all,
    atoms,
    bounds,
    cached,
    intervals_of,
    number,
    powers,
    terms,
    too_large,
)
from tensord.spec.symbolic._sympy.printer import sorted_terms, to_text
from tensord.spec.symbolic._sympy.proofs import is_never_negative, linear_in


def _complement(intervals: list[Interval]) -> list[Interval]:
    ends = [-math.inf, *[end for low, high in intervals for end in (low - 1, high + 1)], math.inf]
    return [(low, high) for low, high in zip(ends[::2], ends[1::2], strict=True) if high > -math.inf and low < math.inf]


def _intersect(a: list[Interval], b: list[Interval]) -> list[Interval]:
    overlaps = [(max(x[0], y[0]), min(x[1], y[1])) for x in a for y in b]
    return [(low, high) for low, high in overlaps if low <= high]


def _within(e: Expr, intervals: list[Interval]) -> Expr:
    """Return the condition that `e` lies in one of the intervals. An end at a bound of `e` becomes infinite."""
    lowest, highest = bounds(e)
    intervals = _intersect(intervals, [(lowest, highest)])
    ends = [end for a, b in intervals for end in (-math.inf if a == lowest else a, math.inf if b == highest else b)]
    if not ends:
        return FALSE
    return TRUE if ends == [-math.inf, math.inf] else InIntervals(e, *map(number, ends))


def _compare_with_zero(e: Expr, *, is_equality: bool) -> Expr:
    """Return `e == 0` or `e >= 0` in normal form: no constant term, no common factor, and a positive first term."""
    constant, rest = e.as_coeff_Add()
    scale = math.gcd(*terms(rest).values()) * (1 if sorted_terms(rest)[0][1] > 0 else -1)
    end, remainder = divmod(-int(constant), scale)
    if is_equality:
        return FALSE if remainder else _within(rest / scale, [(end, end)])
    return _within(rest / scale, [(end + bool(remainder), math.inf) if scale > 0 else (-math.inf, end)])


@cached
def at_least_zero(e: Expr) -> Expr:
    if is_never_negative(e):
        return TRUE
    if is_never_negative(-e - 1):
        return FALSE
    compound = [atom for atom in atoms(e) if type(atom) is not Variable]
    if len(compound) == 1 and type(atom := compound[0]) in (Minimum, Maximum) and len(atom.args) == 2:
        linear = linear_in(e, atom)
        if linear and linear[0].is_Integer:
            join = all_of if (linear[0] > 0) == (type(atom) is Minimum) else any_of
            return join(at_least_zero(linear[0] * case + linear[1]) for case in atom.args)
    condition = _compare_with_zero(e, is_equality=False)
    if (
        type(condition) is InIntervals
        and len(terms(monomial := condition.args[0])) == 1
        and monomial not in (factors := atoms(monomial))
    ):
        is_zero_test = intervals_of(condition) in ([(1, math.inf)], [(-math.inf, 0)])
        if is_zero_test and all(bounds(factor)[0] >= 0 for factor in factors):
            is_positive = all_of(at_least_zero(factor - 1) for factor in factors)
            return is_positive if intervals_of(condition)[0][0] == 1 else negate(is_positive)
    return condition


@cached
def equals_zero(e: Expr) -> Expr:
    if is_never_negative(e):
        return at_least_zero(-e)
    if is_never_negative(-e):
        return at_least_zero(e)
    for atom in atoms(e) if len(atoms(e)) <= 8 else ():
        if atom != e and all(atom in powers(monomial) for monomial in terms(e)):
            lowest = atom ** min(powers(monomial)[atom] for monomial in terms(e))
            return any_of(
                [equals_zero(atom), equals_zero(add_all(k * (monomial / lowest) for monomial, k in terms(e).items()))]
            )
    condition = _compare_with_zero(e, is_equality=True)
    is_one = type(condition) is InIntervals and intervals_of(condition) == [(1, 1)] and condition.args[0].is_Mul
    if is_one and all(bounds(factor)[0] >= 0 for factor in atoms(e)):
        return all_of(equals_zero(factor - 1) for factor in atoms(e))
    return condition


@cached
def negate(condition: Expr) -> Expr:
    if type(condition) is InIntervals:
        return _within(condition.args[0], _complement(intervals_of(condition)))
    if type(condition) in (AllOf, AnyOf):
        dual = AnyOf if type(condition) is AllOf else AllOf
        return dual(*sorted(map(negate, condition.args), key=to_text))
    return FALSE if condition is TRUE else TRUE


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _all_of(frozenset(conditions))


def any_of(conditions: Iterable[Expr]) -> Expr:
    return negate(all_of(map(negate, conditions)))


@cached
def _all_of(conditions: frozenset[Expr]) -> Expr:
    parts = {
        part for condition in conditions for part in (condition.args if type(condition) is AllOf else [condition])
    } - {TRUE}
    if len(parts) > MAX_CASES:
        raise too_large()
    known: dict[Expr, list[Interval]] = {}
    for part in parts:
        if type(part) is InIntervals:
            known[part.args[0]] = _intersect(known.get(part.args[0], [(-math.inf, math.inf)]), intervals_of(part))
    others = {part for part in parts if type(part) is not InIntervals}
    narrowed = {
        any_of(map(functools.partial(_assume, known), part.args)) if _is_simplified_by(part, known) else part
        for part in others
    }
    parts = {_within(e, intervals) for e, intervals in known.items()} | narrowed
    if FALSE in parts:
        return FALSE
    if narrowed != others:
        return all_of(parts)
    if len(parts) > 1:
        return AllOf(*sorted(parts, key=to_text))
    return parts.pop() if parts else TRUE


def _is_simplified_by(alternatives: Expr, known: dict[Expr, list[Interval]]) -> bool:
    return any(_assume(known, part) in (TRUE, FALSE) for part in alternatives.args)


def _assume(known: dict[Expr, list[Interval]], condition: Expr) -> Expr:
    """Return TRUE or FALSE if the `known` intervals decide the condition, and otherwise the condition itself."""
    if type(condition) is not InIntervals or (intervals := known.get(condition.args[0])) is None:
        return condition
    overlap = _intersect(intervals, intervals_of(condition))
    if overlap == intervals:
        return TRUE
    return condition if overlap else FALSE
