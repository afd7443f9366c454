"""Kernels of the elementwise ops.

An op that the standard defines needs no entry in `FUNCTIONS`: it calls the library's function of the same name.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops import elementwise as e
from tensord.spec.ops.definition import Op
from tensord_service.kernels.array_api.erf import erf
from tensord_service.kernels.namespace import Function, Namespace, Native

# For each op's name, a list of dtypes and the function to call for them. That function takes the namespace, the

# library's function of the op's name, and the operands.
Corrections: TypeAlias = dict[str, list[tuple[Sequence[DType], Callable[..., Native]]]]

_TAKE_BOOL = (
    *(e.logical_and, e.logical_or, e.logical_xor, e.logical_not),
    *(e.bitwise_and, e.bitwise_or, e.bitwise_xor, e.bitwise_invert),
)


def call_by_name(ns: Namespace, op: Op, operands: Sequence[Native]) -> Native:
    """Call the library's function that has the op's name, on arrays of one dtype, with any correction it needs."""
    dtype = ns.dtype_of(operands[0])
    if dtype == dtypes.bool_ and op.function not in _TAKE_BOOL:
        operands = [ns.widen(operand) for operand in operands]
    function, correction = getattr(ns.xp, op.name), correction_for(_CORRECTIONS, op, dtype)
    return correction(ns, function, *operands) if correction else function(*operands)


def correction_for(corrections: Corrections, op: Op, dtype: DType) -> Callable[..., Native] | None:
    return next((function for covered, function in corrections.get(op.name, ()) if dtype in covered), None)


def _valid_shifts(ns: Namespace, count: Native) -> tuple[Native, int]:
    """Return a mask of the shift counts that are less than the dtype's width in bits, and that width."""
    width = 8 * ns.dtype_of(count).itemsize
    return (count >= 0) & (count < width), width


def _left_shift(ns: Namespace, shift: Any, x: Native, count: Native) -> Native:
    is_valid, _ = _valid_shifts(ns, count)
    return ns.xp.where(is_valid, shift(x, ns.xp.where(is_valid, count, 0)), 0)


def _right_shift(ns: Namespace, shift: Any, x: Native, count: Native) -> Native:
    is_valid, width = _valid_shifts(ns, count)
    shifted = shift(x, ns.xp.where(is_valid, count, width - 1))
    return shifted if ns.dtype_of(x) in dtypes.SIGNED else ns.xp.where(is_valid, shifted, 0)


def _integer_quotient(ns: Namespace, divide: Any, a: Native, b: Native) -> Native:
    """Floor-divide integers without dividing by 0 or -1, on which a processor may trap."""
    if ns.dtype_of(b) in dtypes.SIGNED:
        a, b = ns.xp.where(b == -1, -a, a), ns.xp.where(b == -1, 1, b)
    return ns.xp.where(b == 0, 0, divide(a, ns.xp.where(b == 0, 1, b)))


def _integer_remainder(ns: Namespace, remainder: Any, a: Native, b: Native) -> Native:
    has_no_remainder = (b == 0) | (b == -1) if ns.dtype_of(b) in dtypes.SIGNED else b == 0
    return remainder(a, ns.xp.where(has_no_remainder, 1, b))


def real_quotient(ns: Namespace, divide: Any, a: Native, b: Native) -> Native:
    """Floor-divide floats. With an infinite operand, the standard asks for the true quotient."""
    return ns.xp.where(ns.xp.isinf(a) | ns.xp.isinf(b), a / b, divide(a, b))


def _real_remainder(ns: Namespace, remainder: Any, a: Native, b: Native) -> Native:
    return ns.xp.copysign(remainder(a, b), b)  # A zero remainder has the divisor's sign too.


def check_integer_exponent(is_negative: bool) -> None:
    if is_negative:
        raise InvalidArgumentError("an integer to a negative power is no integer; cast x1 to a floating dtype")


def integer_power(ns: Namespace, power: Any, a: Native, b: Native) -> Native:
    check_integer_exponent(ns.xp.any(b < 0))
    return power(a, b)


def _real_power(ns: Namespace, power: Any, a: Native, b: Native) -> Native:
    """Raise floats to a power. A library may take a square root for 0.5, which is wrong at -inf and -0.0."""
    return power(ns.xp.where((b == 0.5) & ((a == 0) | (a == -math.inf)), ns.xp.abs(a), a), b)


# These fix results where the standard is silent or allows two, and where libraries are known to depart from it.
_CORRECTIONS: Corrections = {
    "bitwise_left_shift": [(dtypes.INTEGERS, _left_shift)],
    "bitwise_right_shift": [(dtypes.INTEGERS, _right_shift)],
    "floor_divide": [(dtypes.INTEGERS, _integer_quotient), (dtypes.FLOATS, real_quotient)],
    "remainder": [(dtypes.INTEGERS, _integer_remainder), (dtypes.FLOATS, _real_remainder)],
    "pow": [(dtypes.SIGNED, integer_power), (dtypes.FLOATS, _real_power)],
}

FUNCTIONS: dict[str, Function] = {
    "erf": lambda ns, result, x: erf(ns, x),
}
