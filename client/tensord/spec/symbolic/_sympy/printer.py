"""Print an expression as Python source that uses only operators, `min` and `max`."""

import math

from tensord.spec.symbolic._sympy.expressions import (
    AllOf,
    AnyOf,
    Choice,
    Expr,
    InIntervals,
    Interval,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Variable,
    add_all,
    bounds,
    cached,
    intervals_of,
    powers,
    terms,
)


@cached
def to_text(e: Expr) -> str:
    kind = type(e)
    if kind is Variable:
        return str(e.args[0].name)
    if kind in (Minimum, Maximum):
        return f"{'min' if kind is Minimum else 'max'}({', '.join(map(to_text, e.args))})"
    if kind in (Quotient, Remainder):
        return f"{_parenthesize(e.args[0])}{'//' if kind is Quotient else '%'}{_parenthesize(e.args[1])}"
    if kind is Choice:
        condition, first, second = e.args
        scaled = f"({to_text(condition)})" + ("" if first - second == 1 else f"*{_parenthesize(first - second)}")
        return scaled if second == 0 else f"{to_text(second)} + {scaled}"
    if kind is InIntervals:
        return _comparison(e.args[0], intervals_of(e))
    if kind is AnyOf:
        return " or ".join(map(to_text, e.args))
    if kind is AllOf:
        return " and ".join([f"({to_text(part)})" if " or " in to_text(part) else to_text(part) for part in e.args])
    return str(int(e)) if e.is_Integer else _polynomial(e)


def sorted_terms(e: Expr) -> list[tuple[Expr, int]]:
    """Return the monomials with their coefficients, highest degree first."""
    return sorted(terms(e).items(), key=lambda term: (-sum(powers(term[0]).values()), _monomial(term[0])))


def _parenthesize(e: Expr) -> str:
    is_one_word = type(e) in (Variable, Minimum, Maximum) or (e.is_Integer and e >= 0)
    return to_text(e) if is_one_word else f"({to_text(e)})"


def _monomial(monomial: Expr) -> str:
    return "*".join(sorted([_parenthesize(atom) + f"**{n}" * (n > 1) for atom, n in powers(monomial).items()]))


def _polynomial(e: Expr) -> str:
    signed = []
    for monomial, k in sorted(sorted_terms(e), key=lambda term: term[1] < 0):
        factors = [str(abs(k))] * (abs(k) != 1 or monomial == 1) + [_monomial(monomial)] * (monomial != 1)
        signed.append(f"{'-' if k < 0 else '+'} {'*'.join(factors)}")
    source = " ".join(signed)
    return source[2:] if source[0] == "+" else f"-{source[2:]}"


def _comparison(e: Expr, intervals: list[Interval]) -> str:
    negative = add_all(-k * monomial for monomial, k in terms(e).items() if k < 0)
    lowest, highest = bounds(e)

    def compared(operator: str, end: int) -> str:
        return f"{to_text(e + negative)} {operator} {to_text(negative + end)}"

    def inside(low: int, high: int) -> str:
        if max(low, lowest) == min(high, highest):
            return compared("==", max(low, lowest))
        ends = [(">=", low), ("<=", high)]
        return " and ".join([compared(operator, end) for operator, end in ends if abs(end) != math.inf])

    if len(intervals) == 2 and (intervals[0][0], intervals[1][0] - intervals[0][1], intervals[1][1]) == (
        -math.inf,
        2,
        math.inf,
    ):
        return compared("!=", intervals[0][1] + 1)
    return " or ".join([inside(*interval) for interval in intervals])
