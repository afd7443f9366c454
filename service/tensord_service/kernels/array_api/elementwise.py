"""The elementwise family: operands are cast to one dtype, and meet the namespace's function of the op's name."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops.definition import Op
from tensord.spec.promotion import DEFAULTS
from tensord_service.dispatch import notes
from tensord_service.kernels.array_api.erf import erf
from tensord_service.kernels.namespace import Namespace, Native
from tensord_service.kernels.overrides.elementwise import IDENTITIES, cast_notes, is_rounded_first, working_dtype


def promoted(op: Op, operands: Sequence[Any], types: Sequence[Any], cast: Callable[[Any, DType], Any]) -> list[Any]:
    """The operands in the dtype in which the op is computed. `types` has the type of each, or the scalar itself."""
    computed, dtype = op.rule.dtypes(*types)  # type: ignore[attr-defined]
    working = working_dtype(op.name, computed)
    if notes.wanted():
        given = tuple([None if type(x) in DEFAULTS else x.dtype for x in types])
        notes.add(op, casts=cast_notes(op, given, working, dtype))
    return [cast(cast(x, computed) if is_rounded_first(x) else x, working) for x in operands]


def compute(ns: Namespace, op: Op, operands: Sequence[Any]) -> Native:
    name, types = op.name, [ns.type_of(operand) for operand in operands]
    if name in IDENTITIES and types[0].dtype in IDENTITIES[name]:
        return operands[0]
    operands = promoted(op, operands, types, ns.cast)
    working = ns.dtype_of(operands[0])
    if working == dtypes.bool_ and not name.startswith(("logical", "bitwise")):
        operands = [ns.widened(operand) for operand in operands]
    if name == "erf":
        return erf(ns, *operands)
    function = getattr(ns.xp, name)
    for kinds, mended in _MENDED.get(name, ()):
        if working in kinds:
            return mended(ns, function, *operands)
    return function(*operands)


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


def _real_quotient(ns: Namespace, divide: Any, a: Native, b: Native) -> Native:
    return ns.xp.where(ns.xp.isinf(a) | ns.xp.isinf(b), a / b, divide(a, b))


def _real_remainder(ns: Namespace, remainder: Any, a: Native, b: Native) -> Native:
    return ns.xp.copysign(remainder(a, b), b)  # a zero has the divisor's sign too


def _integer_power(ns: Namespace, power: Any, a: Native, b: Native) -> Native:
    if ns.xp.any(b < 0):
        raise InvalidArgumentError("an integer to a negative power is no integer; cast x1 to a floating dtype")
    return power(a, b)


def _real_power(ns: Namespace, power: Any, a: Native, b: Native) -> Native:
    """A library may take a square root for a power of 0.5, which is wrong at -inf and -0.0."""
    return power(ns.xp.where((b == 0.5) & ((a == 0) | (a == -math.inf)), ns.xp.abs(a), a), b)


# Where the standard is silent or allows two results, and where libraries are known to depart from it.
_MENDED: dict[str, list[tuple[Sequence[DType], Callable[..., Native]]]] = {
    "bitwise_left_shift": [(dtypes.INTEGERS, _left_shift)],
    "bitwise_right_shift": [(dtypes.INTEGERS, _right_shift)],
    "floor_divide": [(dtypes.INTEGERS, _integer_quotient), (dtypes.FLOATS, _real_quotient)],
    "remainder": [(dtypes.INTEGERS, _integer_remainder), (dtypes.FLOATS, _real_remainder)],
    "pow": [(dtypes.SIGNED, _integer_power), (dtypes.FLOATS, _real_power)],
}
