"""The elementwise family, through ufuncs: they cast in small blocks, and can reuse a donated operand's memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import erf, nextafter
from tensord.spec.promotion import SCALAR_DTYPES
from tensord.spec.sizes import broadcast
from tensord_service.dispatch import tracing
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.array_api.elementwise import Corrections, correction_for, integer_power, real_quotient
from tensord_service.kernels.namespace import Native, rounded
from tensord_service.kernels.overrides.arrays import Arrays, Pointwise, cast, into
from tensord_service.kernels.promotion import cast_notes, is_identity, is_rounded_first, signature, working_dtype

_UFUNCS = {
    "abs": "absolute", "acos": "arccos", "acosh": "arccosh", "asin": "arcsin", "asinh": "arcsinh", "atan": "arctan",
    "atan2": "arctan2", "atanh": "arctanh", "bitwise_invert": "invert", "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift", "conj": "conjugate", "pow": "power", "round": "rint",
}  # fmt: skip


class _Loop(NamedTuple):
    """One op on one device, for operands of some dtypes."""

    function: Pointwise | None  # None where the operand is the result
    working: DType
    casts: bool


class _Declared(NamedTuple):
    arguments: tuple[DType, ...]
    results: tuple[DType, ...]


def run(find: Callable[[str], Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    operands, tensors = [arguments[name] for name in op.tensor_parameters], op.operands(arguments)
    first, last = tensors[0], tensors[-1]
    shape = first.shape if first.shape == last.shape else broadcast(first.shape, last.shape)
    given, computed, dtype = signature(op, arguments)
    arrays: Arrays = find(first.device).arrays
    function, working, casts = _loop(arrays, op, given, computed, dtype)
    if function is None:
        return (first,)
    if casts and tracing.is_active():
        tracing.annotate(op, casts=cast_notes(op, given, working, dtype))

    def work() -> Sequence[Tensor]:
        donated: tuple[Tensor, ...] = ()
        natives, out = [], None
        for operand in operands:
            if type(operand) in SCALAR_DTYPES:
                natives.append(rounded(operand, working))
            else:
                natives.append(arrays.unwrap(operand))
                if operand.is_donated and operand.dtype == dtype and operand.shape == shape:
                    out, donated = natives[-1], (operand,)
        return (arrays.wrap(arrays.map(function, natives, shape, dtype, out), donated),)

    return arrays.run(work)


def resolve(arrays: Arrays, op: Op, arguments: Arguments) -> tuple[Pointwise | None, DType]:
    """Return the function that `run` would apply, and the dtype to which it would round a Python scalar."""
    function, working, _ = _loop(arrays, op, *signature(op, arguments))
    return function, working


def convert(dtype: DType, x: Native, out: Native = None) -> Native:
    """The function of `astype`."""
    return into(out, x != 0 if dtype == dtypes.bool_ else x, dtype)


def select(xp: Any, dtype: DType, condition: Native, x1: Native, x2: Native, out: Native = None) -> Native:
    """The function of `where`."""
    return into(out, xp.where(cast(condition, dtypes.bool_), cast(x1, dtype), cast(x2, dtype)), dtype)


def scratch_per_element(op: Op, arguments: Arguments) -> int:
    """The most bytes that `run` holds beside its operands and its result."""
    given, computed, dtype = signature(op, arguments)
    working = working_dtype(op, computed)
    copies = len(cast_notes(op, given, working, dtype))
    if correction_for(_CORRECTIONS, op, working):
        return (copies + 4) * working.itemsize
    return 0 if _can_cast_inside(op, given, computed, dtype) else 2 * copies * working.itemsize


@functools.lru_cache(maxsize=4096)
def _loop(arrays: Arrays, op: Op, given: tuple[DType | None, ...], computed: DType, dtype: DType) -> _Loop:
    if is_identity(op, computed):
        return _Loop(None, computed, False)
    working = working_dtype(op, computed)
    declared = _Declared((working,) * len(given), (working if dtype == computed else dtype,))
    casts = needs_dynamic_casting(declared, Operands([working if kind is None else kind for kind in given], (dtype,)))
    ufunc = arrays.ufunc(_UFUNCS.get(op.name, op.name), working)
    correction = correction_for(_CORRECTIONS, op, working)
    if correction is None and not casts:
        return _Loop(ufunc, working, False)

    def casting_inside(*operands: Native, out: Native = None) -> Native:
        result = ufunc(*operands, out=out, dtype=working, casting="unsafe")
        return cast(result, dtype)

    def casting_first(*operands: Native, out: Native = None) -> Native:
        exact = [cast(cast(x, computed) if is_rounded_first(x) else x, working) for x in operands]
        return into(out, correction(arrays, ufunc, *exact) if correction else ufunc(*exact), dtype)

    can_cast = correction is None and _can_cast_inside(op, given, computed, dtype)
    return _Loop(casting_inside if can_cast else casting_first, working, casts)


def _can_cast_inside(op: Op, given: tuple[DType | None, ...], computed: DType, dtype: DType) -> bool:
    is_direct = all(kind is None or kind == computed or computed == working_dtype(op, computed) for kind in given)
    return is_direct and dtype == computed != dtypes.bool_ and op.function not in (erf, nextafter)


def _complex_expm1(ns: Arrays, ufunc: Any, x: Native) -> Native:
    result = ns.xp.where(ns.xp.isfinite(x), ufunc(x), ns.xp.exp(x) - 1)
    result.real[...] += 0.0  # the standard has +0 for -0 too
    result.imag[...] = ns.xp.where(x.imag == 0, x.imag, result.imag)  # even where the real part overflows
    return result


def _half_nextafter(ns: Arrays, ufunc: Any, a: Native, b: Native) -> Native:
    """Of two zeros, NumPy gives the first."""
    return ns.xp.where(a == b, b, ufunc(a, b))


def _complex_tanh(ns: Arrays, ufunc: Any, x: Native) -> Native:
    """At an infinite real part, the zero has the sign of the imaginary part, where C gives it that of its sine."""
    result = ns.xp.asarray(ufunc(x))
    result.imag[...] = ns.xp.where(ns.xp.isinf(x.real), ns.xp.copysign(ns.xp.zeros_like(x.imag), x.imag), result.imag)
    return result


def _real_power(ns: Arrays, ufunc: Any, a: Native, b: Native) -> Native:
    """NumPy takes a square root for a power of 0.5 that is the same throughout, which is wrong at -inf and -0.0."""
    result = ufunc(a, b)
    if (b.size == 1 or 0 in b.strides) and (b == 0.5).any():
        return ns.xp.where(b == 0.5, ns.xp.where(a == -math.inf, -a, result + 0), result)
    return result


# Where a ufunc does not give what the standard says, or CuPy's not what NumPy's does.
_CORRECTIONS: Corrections = {
    "floor_divide": [(dtypes.FLOATS, real_quotient)],
    "expm1": [(dtypes.COMPLEXES, _complex_expm1)],
    "tanh": [(dtypes.COMPLEXES, _complex_tanh)],
    "nextafter": [([dtypes.float16], _half_nextafter)],
    "pow": [(dtypes.SIGNED, integer_power), (dtypes.FLOATS, _real_power)],
}
