"""The elementwise family: operands are cast to one dtype, and meet the namespace's function of the op's name."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops import elementwise as e
from tensord.spec.ops.definition import Op
from tensord_service.kernels.array_api.erf import erf
from tensord_service.kernels.namespace import Namespace, Native
from tensord_service.kernels.promotion import is_identity, promoted

# By the op's name: some dtypes, and a function of the namespace, the library's own function and the operands.
Corrections: TypeAlias = dict[str, list[tuple[Sequence[DType], Callable[..., Native]]]]

_TAKE_BOOL = (
    *(e.logical_and, e.logical_or, e.logical_xor, e.logical_not),
    *(e.bitwise_and, e.bitwise_or, e.bitwise_xor, e.bitwise_invert),
)


def compute(ns: Namespace, op: Op, operands: Sequence[Any]) -> Native:
    types = [ns.type_of(operand) for operand in operands]
    if len(types) == 1 and is_identity(op, types[0].dtype):
        return operands[0]
    operands = promoted(op, operands, types, ns.cast)
    working = ns.dtype_of(operands[0])
    if working == dtypes.bool_ and op.function not in _TAKE_BOOL:
        operands = [ns.widened(operand) for operand in operands]
    if op.function is e.erf:
        return erf(ns, *operands)
    function, correction = getattr(ns.xp, op.name), correction_for(_CORRECTIONS, op, working)
    return correction(ns, function, *operands) if correction else function(*operands)


def correction_for(corrections: Corrections, op: Op, dtype: DType) -> Callable[..., Native] | None:
    return next((function for kinds, function in corrections.get(op.name, ()) if dtype in kinds), None)


def _counts(ns: Namespace, count: Native) -> tuple[Native, int]:
    """Which counts of a shift are less than the dtype's width, and that width."""
    width = 8 * ns.dtype_of(count).itemsize
    return (count >= 0) & (count < width), width


def _left_shift(ns: Namespace, shift: Any, x: Native, count: Native) -> Native:
    fits, _ = _counts(ns, count)
    return ns.xp.where(fits, shift(x, ns.xp.where(fits, count, 0)), 0)


def _right_shift(ns: Namespace, shift: Any, x: Native, count: Native) -> Native:
    fits, width = _counts(ns, count)
    shifted = shift(x, ns.xp.where(fits, count, width - 1))
    return shifted if ns.dtype_of(x) in dtypes.SIGNED else ns.xp.where(fits, shifted, 0)


def _integer_quotient(ns: Namespace, divide: Any, a: Native, b: Native) -> Native:
    """A processor may trap on a division by 0, and on that of the least integer by -1."""
    if ns.dtype_of(b) in dtypes.SIGNED:
        a, b = ns.xp.where(b == -1, -a, a), ns.xp.where(b == -1, 1, b)
    return ns.xp.where(b == 0, 0, divide(a, ns.xp.where(b == 0, 1, b)))


def _integer_remainder(ns: Namespace, remainder: Any, a: Native, b: Native) -> Native:
    leaves_none = (b == 0) | (b == -1) if ns.dtype_of(b) in dtypes.SIGNED else b == 0
    return remainder(a, ns.xp.where(leaves_none, 1, b))


def real_quotient(ns: Namespace, divide: Any, a: Native, b: Native) -> Native:
    return ns.xp.where(ns.xp.isinf(a) | ns.xp.isinf(b), a / b, divide(a, b))


def _real_remainder(ns: Namespace, remainder: Any, a: Native, b: Native) -> Native:
    return ns.xp.copysign(remainder(a, b), b)  # a zero has the divisor's sign too


def require_whole_power(is_negative: bool) -> None:
    if is_negative:
        raise InvalidArgumentError("an integer to a negative power is no integer; cast x1 to a floating dtype")


def integer_power(ns: Namespace, power: Any, a: Native, b: Native) -> Native:
    require_whole_power(ns.xp.any(b < 0))
    return power(a, b)


def _real_power(ns: Namespace, power: Any, a: Native, b: Native) -> Native:
    """A library may take a square root for a power of 0.5, which is wrong at -inf and -0.0."""
    return power(ns.xp.where((b == 0.5) & ((a == 0) | (a == -math.inf)), ns.xp.abs(a), a), b)


# Where the standard is silent or allows two results, and where libraries are known to depart from it.
_CORRECTIONS: Corrections = {
    "bitwise_left_shift": [(dtypes.INTEGERS, _left_shift)],
    "bitwise_right_shift": [(dtypes.INTEGERS, _right_shift)],
    "floor_divide": [(dtypes.INTEGERS, _integer_quotient), (dtypes.FLOATS, real_quotient)],
    "remainder": [(dtypes.INTEGERS, _integer_remainder), (dtypes.FLOATS, _real_remainder)],
    "pow": [(dtypes.SIGNED, integer_power), (dtypes.FLOATS, _real_power)],
}
