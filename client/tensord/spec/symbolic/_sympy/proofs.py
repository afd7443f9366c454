"""Try to prove that an expression is never negative. A failure does not mean that it can be negative."""

from collections.abc import Sequence

from tensord.spec.errors import TooLargeError
from tensord.spec.symbolic._sympy.expressions import (
    Choice,
    Expr,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Variable,
    add_all,
    atoms,
    bounds,
    cached,
    powers,
    product,
    replace_atoms,
    sample_value,
    terms,
    variable,
)

_MAX_STEPS, _MAX_ATOMS, _MAX_TERMS = 6, 8, 32  # With these limits, a proof has at most 64 cases, and each is short.
# Most false claims fail at one of these points, and trying them is much quicker than attempting a proof.
_SAMPLE_POINTS = (0, 1, 1 << 30, -1, -2, -3, -4)


@cached
def is_never_negative(e: Expr, steps: int = _MAX_STEPS) -> bool:
    if bounds(e)[0] >= 0:
        return True
    if steps <= 0 or len(terms(e)) > _MAX_TERMS or sum(type(atom) is not Variable for atom in atoms(e)) > _MAX_ATOMS:
        return False
    if any(sample_value(e, at) < 0 for at in _SAMPLE_POINTS):
        return False
    try:
        return _by_cases(e, steps - 1)
    except TooLargeError:
        return False


def linear_in(e: Expr, atom: Expr) -> tuple[Expr, Expr] | None:
    """Return `(slope, rest)` such that `e == slope * atom + rest`, or None if the atom has a higher power."""
    with_atom = {monomial: k for monomial, k in terms(e).items() if atom in powers(monomial)}
    if any(powers(monomial)[atom] > 1 for monomial in with_atom):
        return None
    rest = add_all(k * monomial for monomial, k in terms(e).items() if monomial not in with_atom)
    return add_all(k * (monomial / atom) for monomial, k in with_atom.items()), rest


def _by_cases(e: Expr, steps: int) -> bool:
    """Eliminate one atom and prove what remains. Atoms whose elimination loses no precision are tried first."""
    options = [(atom, _sign_of_slope(e, atom)) for atom in atoms(e) if type(atom) is not Variable]
    for atom, sign in options:
        if (type(atom) is Maximum and sign <= 0) or (type(atom) is Minimum and sign >= 0) or type(atom) is Choice:
            cases = atom.args[1:] if type(atom) is Choice else atom.args
            return all(is_never_negative(_replace(e, atom, case), _steps_left(cases, steps)) for case in cases)
    for atom, sign in options:
        if type(atom) in (Minimum, Maximum):
            return any(is_never_negative(_replace(e, atom, case), _steps_left(atom.args, steps)) for case in atom.args)
        dividend, divisor = atom.args
        if sign and type(atom) is Remainder and bounds(divisor)[0] > 0:
            return is_never_negative(_replace(e, atom, divisor - 1 if sign < 0 else divisor * 0), steps)
        if sign and type(atom) is Quotient and divisor.is_Integer and (linear := linear_in(e, atom)):
            multiple = dividend if sign < 0 else dividend - divisor + 1  # a bound of divisor * atom
            return is_never_negative(product(linear[0], multiple) + divisor * linear[1] + divisor - 1, steps)
    shifted = replace_atoms(e, _shift_to_zero)
    return bool(bounds(shifted)[0] >= 0)


def _steps_left(cases: Sequence[Expr], steps: int) -> int:
    return steps + 1 - (len(cases) - 1).bit_length()


def _sign_of_slope(e: Expr, atom: Expr) -> int:
    """Return 1 if `e` never decreases as the atom grows, -1 if it never increases, and 0 if neither is known."""
    if (linear := linear_in(e, atom)) is None:
        return 0
    low, high = bounds(linear[0])
    return 1 if low >= 0 else -1 if high <= 0 else 0


def _replace(e: Expr, atom: Expr, value: Expr) -> Expr:
    return replace_atoms(e, lambda other: value if other == atom else other)


def _shift_to_zero(atom: Expr) -> Expr:
    """Rewrite a variable as its lower bound plus a new variable that starts at 0."""
    low, high = bounds(atom)
    return variable(f"{atom.args[0]} above {low}", 0, high - low) + low if type(atom) is Variable else atom
