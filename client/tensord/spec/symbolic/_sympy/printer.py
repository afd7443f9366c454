"""An expression as Python, with operators, `min` and `max` alone."""

import math

from tensord.spec.symbolic._sympy.expressions import (
    Choice,
    Every,
    Expr,
    Least,
    Most,
    Quotient,
    Remainder,
    Some,
    Span,
    Variable,
    Within,
    bounds,
    cached,
    powers,
    spans_of,
    terms,
    total,
)


@cached
def text(e: Expr) -> str:
    kind = type(e)
    if kind is Variable:
        return str(e.args[0].name)
    if kind in (Least, Most):
        return f"{'min' if kind is Least else 'max'}({', '.join(map(text, e.args))})"
    if kind in (Quotient, Remainder):
        return f"{_enclosed(e.args[0])}{'//' if kind is Quotient else '%'}{_enclosed(e.args[1])}"
    if kind is Choice:
        condition, first, second = e.args
        scaled = f"({text(condition)})" + ("" if first - second == 1 else f"*{_enclosed(first - second)}")
        return scaled if second == 0 else f"{text(second)} + {scaled}"
    if kind is Within:
        return _comparison(e.args[0], spans_of(e))
    if kind is Some:
        return " or ".join(map(text, e.args))
    if kind is Every:
        return " and ".join([f"({text(part)})" if " or " in text(part) else text(part) for part in e.args])
    return str(int(e)) if e.is_Integer else _polynomial(e)


def in_order(e: Expr) -> list[tuple[Expr, int]]:
    """The terms, highest degree first."""
    return sorted(terms(e).items(), key=lambda term: (-sum(powers(term[0]).values()), _monomial(term[0])))


def _enclosed(e: Expr) -> str:
    is_one_word = type(e) in (Variable, Least, Most) or (e.is_Integer and e >= 0)
    return text(e) if is_one_word else f"({text(e)})"


def _monomial(monomial: Expr) -> str:
    return "*".join(sorted([_enclosed(atom) + f"**{n}" * (n > 1) for atom, n in powers(monomial).items()]))


def _polynomial(e: Expr) -> str:
    signed = []
    for monomial, k in sorted(in_order(e), key=lambda term: term[1] < 0):
        factors = [str(abs(k))] * (abs(k) != 1 or monomial == 1) + [_monomial(monomial)] * (monomial != 1)
        signed.append(f"{'-' if k < 0 else '+'} {'*'.join(factors)}")
    whole = " ".join(signed)
    return whole[2:] if whole[0] == "+" else f"-{whole[2:]}"


def _comparison(e: Expr, spans: list[Span]) -> str:
    negative = total(-k * monomial for monomial, k in terms(e).items() if k < 0)
    least, most = bounds(e)

    def compared(operator: str, end: int) -> str:
        return f"{text(e + negative)} {operator} {text(negative + end)}"

    def inside(low: int, high: int) -> str:
        if max(low, least) == min(high, most):
            return compared("==", max(low, least))
        ends = [(">=", low), ("<=", high)]
        return " and ".join([compared(operator, end) for operator, end in ends if abs(end) != math.inf])

    if len(spans) == 2 and (spans[0][0], spans[1][0] - spans[0][1], spans[1][1]) == (-math.inf, 2, math.inf):
        return compared("!=", spans[0][1] + 1)
    return " or ".join([inside(*span) for span in spans])
