"""Prove that an expression is never negative. No proof is no disproof."""

from collections.abc import Sequence

from tensord.spec.errors import TooLargeError
from tensord.spec.symbolic._sympy.expressions import (
    Choice,
    Expr,
    Least,
    Most,
    Quotient,
    Remainder,
    Variable,
    atoms,
    bounds,
    cached,
    powers,
    product,
    rebuilt,
    sampled,
    terms,
    total,
    variable,
)

_STEPS, _ATOMS, _TERMS = 6, 8, 32  # so a proof has at most 64 cases, and each is short
_POINTS = (
    0,
    1,
    1 << 30,
    -1,
    -2,
    -3,
    -4,
)  # most false claims fail at one of these, which is quicker than a proof's failing


@cached
def is_never_negative(e: Expr, steps: int = _STEPS) -> bool:
    if bounds(e)[0] >= 0:
        return True
    if steps <= 0 or len(terms(e)) > _TERMS or sum(type(atom) is not Variable for atom in atoms(e)) > _ATOMS:
        return False
    if any(sampled(e, at) < 0 for at in _POINTS):
        return False
    try:
        return _by_cases(e, steps - 1)
    except TooLargeError:
        return False


def linear_in(e: Expr, atom: Expr) -> tuple[Expr, Expr] | None:
    """The slope and the rest, unless the atom has a higher power."""
    having = {monomial: k for monomial, k in terms(e).items() if atom in powers(monomial)}
    if any(powers(monomial)[atom] > 1 for monomial in having):
        return None
    rest = total(k * monomial for monomial, k in terms(e).items() if monomial not in having)
    return total(k * (monomial / atom) for monomial, k in having.items()), rest


def _by_cases(e: Expr, steps: int) -> bool:
    """Remove one atom. Those that lose nothing by it go first."""
    options = [(atom, _sign_of_slope(e, atom)) for atom in atoms(e) if type(atom) is not Variable]
    for atom, sign in options:
        if (type(atom) is Most and sign <= 0) or (type(atom) is Least and sign >= 0) or type(atom) is Choice:
            cases = atom.args[type(atom) is Choice :]
            return all(is_never_negative(_with(e, atom, case), _after(cases, steps)) for case in cases)
    for atom, sign in options:
        if type(atom) in (Least, Most):
            return any(is_never_negative(_with(e, atom, case), _after(atom.args, steps)) for case in atom.args)
        top, divisor = atom.args
        if sign and type(atom) is Remainder and bounds(divisor)[0] > 0:
            return is_never_negative(_with(e, atom, divisor - 1 if sign < 0 else divisor * 0), steps)
        if sign and type(atom) is Quotient and divisor.is_Integer and (line := linear_in(e, atom)):
            multiple = top if sign < 0 else top - divisor + 1  # a bound of divisor * atom
            return is_never_negative(product(line[0], multiple) + divisor * line[1] + divisor - 1, steps)
    counted_from_zero = rebuilt(e, _from_zero)
    return bool(bounds(counted_from_zero)[0] >= 0)


def _after(cases: Sequence[Expr], steps: int) -> int:
    return steps + 1 - (len(cases) - 1).bit_length()


def _sign_of_slope(e: Expr, atom: Expr) -> int:
    if (line := linear_in(e, atom)) is None:
        return 0
    low, high = bounds(line[0])
    return 1 if low >= 0 else -1 if high <= 0 else 0


def _with(e: Expr, atom: Expr, value: Expr) -> Expr:
    return rebuilt(e, lambda other: value if other == atom else other)


def _from_zero(atom: Expr) -> Expr:
    low, high = bounds(atom)
    return variable(f"{atom.args[0]} above {low}", 0, high - low) + low if type(atom) is Variable else atom
