"""The elementwise family, through ufuncs: they cast in small blocks, and can write to a spare operand's memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.promotion import DEFAULTS
from tensord.spec.sizes import broadcast
from tensord_service.dispatch import notes
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.overrides.arrays import Arrays, Native, Pointwise, cast, into, rounded

_UFUNCS = {
    "abs": "absolute", "acos": "arccos", "acosh": "arccosh", "asin": "arcsin", "asinh": "arcsinh", "atan": "arctan",
    "atan2": "arctan2", "atanh": "arctanh", "bitwise_invert": "invert", "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift", "conj": "conjugate", "pow": "power", "round": "rint",
}  # fmt: skip
_WHOLE = (dtypes.bool_, *dtypes.INTEGERS)
# The dtypes that an op leaves as they are.
IDENTITIES = {
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), _WHOLE),
    "abs": (dtypes.bool_, *dtypes.UNSIGNED),
    "conj": (*_WHOLE, *dtypes.FLOATS),
    "positive": tuple(NAMES),
}


class _Loop(NamedTuple):
    """One op on one device, for operands of some dtypes."""

    function: Pointwise | None  # None where the operand is the result
    working: DType
    casts: bool


class _Declared(NamedTuple):
    arguments: tuple[DType, ...]
    results: tuple[DType, ...]


def run(find: Callable[[str], Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    operands, tensors = [arguments[name] for name in op.tensors], op.operands(arguments)
    first, last = tensors[0], tensors[-1]
    shape = first.shape if first.shape == last.shape else broadcast(first.shape, last.shape)
    given, computed, dtype = _signature(op, arguments)
    arrays: Arrays = find(first.device).arrays
    function, working, casts = _loop(arrays, op.name, given, computed, dtype)
    if function is None:
        return (first,)
    if casts and notes.wanted():
        notes.add(op, casts=cast_notes(op, given, working, dtype))

    def work() -> Sequence[Tensor]:
        spare: tuple[Tensor, ...] = ()
        natives, out = [], None
        for operand in operands:
            if type(operand) in DEFAULTS:
                natives.append(rounded(operand, working))
            else:
                natives.append(arrays.unwrap(operand))
                if operand.is_spare and operand.dtype == dtype and operand.shape == shape:
                    out, spare = natives[-1], (operand,)
        return (arrays.wrap(arrays.map(function, natives, shape, dtype, out), spare),)

    return arrays.run(work)


def is_identity(name: str, dtype: DType) -> bool:
    return dtype in IDENTITIES.get(name, ())


def resolve(arrays: Arrays, op: Op, arguments: Arguments) -> tuple[Pointwise | None, DType]:
    """Return the function that `run` would apply, and the dtype to which it would round a Python scalar."""
    function, working, _ = _loop(arrays, op.name, *_signature(op, arguments))
    return function, working


def convert(dtype: DType, x: Native, out: Native = None) -> Native:
    """The function of `astype`."""
    return into(out, x != 0 if dtype == dtypes.bool_ else x, dtype)


def select(xp: Any, dtype: DType, condition: Native, x1: Native, x2: Native, out: Native = None) -> Native:
    """The function of `where`."""
    return into(out, xp.where(cast(condition, dtypes.bool_), cast(x1, dtype), cast(x2, dtype)), dtype)


def _signature(op: Op, arguments: Arguments) -> tuple[tuple[DType | None, ...], DType, DType]:
    """The operands' dtypes, with None for a scalar; the dtype in which they meet; and the result's."""
    operands = [arguments[name] for name in op.tensors]
    computed, dtype = op.rule.dtypes(*operands)  # type: ignore[attr-defined]
    return tuple([None if type(operand) in DEFAULTS else operand.dtype for operand in operands]), computed, dtype


def casts_of(op: Op, arguments: Arguments) -> list[dict[str, str]]:
    """What `run` would note."""
    given, computed, dtype = _signature(op, arguments)
    return cast_notes(op, given, working_dtype(op.name, computed), dtype)


def scratch_per_element(op: Op, arguments: Arguments) -> int:
    """The most bytes that `run` holds beside its operands and its result."""
    given, computed, dtype = _signature(op, arguments)
    working = working_dtype(op.name, computed)
    copies = len(cast_notes(op, given, working, dtype))
    if _mended(op.name, working):
        return (copies + 4) * working.itemsize
    return 0 if _can_cast_inside(op.name, given, computed, dtype) else 2 * copies * working.itemsize


def working_dtype(name: str, computed: DType) -> DType:
    """The dtype in which an op's function runs, and to which its Python scalars are rounded."""
    return computed if name == "nextafter" else dtypes.working(computed)


def is_rounded_first(operand: Any) -> bool:
    """Whether an operand beside half precision is rounded to it, as the promotion says, before it is widened.

    As in PyTorch, a scalar or a 0-d tensor is not, so that a half-precision sum can be divided by a large count.
    """
    return bool(getattr(operand, "shape", ()))


def cast_notes(op: Op, given: tuple[DType | None, ...], working: DType, dtype: DType) -> list[dict[str, str]]:
    steps = [(name, own, working) for name, own in zip(op.tensors, given, strict=True) if own is not None]
    steps += [("out", working, dtype)] if dtype in dtypes.HALVES else []
    return [{"operand": name, "from": NAMES[old], "to": NAMES[new]} for name, old, new in steps if old != new]


@functools.lru_cache(maxsize=4096)
def _loop(arrays: Arrays, name: str, given: tuple[DType | None, ...], computed: DType, dtype: DType) -> _Loop:
    if is_identity(name, computed):
        return _Loop(None, computed, False)
    working = working_dtype(name, computed)
    declared = _Declared((working,) * len(given), (working if dtype == computed else dtype,))
    casts = needs_dynamic_casting(declared, Operands([working if own is None else own for own in given], (dtype,)))
    ufunc = arrays.ufunc(_UFUNCS.get(name, name), working)
    mended = _mended(name, working)
    if mended is None and not casts:
        return _Loop(ufunc, working, False)

    def casting_inside(*operands: Native, out: Native = None) -> Native:
        result = ufunc(*operands, out=out, dtype=working, casting="unsafe")
        return cast(result, dtype)

    def casting_first(*operands: Native, out: Native = None) -> Native:
        exact = [cast(cast(x, computed) if is_rounded_first(x) else x, working) for x in operands]
        return into(out, mended(arrays.xp, ufunc, *exact) if mended else ufunc(*exact), dtype)

    can_cast = mended is None and _can_cast_inside(name, given, computed, dtype)
    return _Loop(casting_inside if can_cast else casting_first, working, casts)


def _can_cast_inside(name: str, given: tuple[DType | None, ...], computed: DType, dtype: DType) -> bool:
    is_direct = all(own is None or own == computed or computed == working_dtype(name, computed) for own in given)
    return is_direct and dtype == computed != dtypes.bool_ and name not in ("erf", "nextafter")


def _mended(name: str, dtype: DType) -> Callable[..., Native] | None:
    """Where a ufunc does not give what the standard says, or CuPy's not what NumPy's does."""
    if name == "floor_divide" and dtype in dtypes.FLOATS:
        return _floor_divide
    if name == "expm1" and dtype in dtypes.COMPLEXES:
        return _complex_expm1
    if name == "tanh" and dtype in dtypes.COMPLEXES:
        return _complex_tanh
    if name == "nextafter" and dtype == dtypes.float16:
        return _half_nextafter
    if name == "pow" and dtype in dtypes.SIGNED:
        return _integer_power
    if name == "pow" and dtype in dtypes.FLOATS:
        return _real_power
    return None


def _floor_divide(xp: Any, ufunc: Any, a: Native, b: Native) -> Native:
    return xp.where(xp.isinf(a) | xp.isinf(b), xp.divide(a, b), ufunc(a, b))


def _complex_expm1(xp: Any, ufunc: Any, x: Native) -> Native:
    result = xp.where(xp.isfinite(x), ufunc(x), xp.exp(x) - 1)
    result.real[...] += 0.0  # the standard has +0 for -0 too
    result.imag[...] = xp.where(x.imag == 0, x.imag, result.imag)  # even where the real part overflows
    return result


def _half_nextafter(xp: Any, ufunc: Any, a: Native, b: Native) -> Native:
    """Of two zeros, NumPy gives the first."""
    return xp.where(a == b, b, ufunc(a, b))


def _complex_tanh(xp: Any, ufunc: Any, x: Native) -> Native:
    """At an infinite real part, the zero has the sign of the imaginary part, where C gives it that of its sine."""
    result = xp.asarray(ufunc(x))
    result.imag[...] = xp.where(xp.isinf(x.real), xp.copysign(xp.zeros_like(x.imag), x.imag), result.imag)
    return result


def _integer_power(xp: Any, ufunc: Any, a: Native, b: Native) -> Native:
    if (b < 0).any():
        raise InvalidArgumentError("an integer to a negative power is no integer; cast x1 to a floating dtype")
    return ufunc(a, b)


def _real_power(xp: Any, ufunc: Any, a: Native, b: Native) -> Native:
    """NumPy takes a square root for a power of 0.5 that is the same throughout, which is wrong at -inf and -0.0."""
    result = ufunc(a, b)
    if (b.size == 1 or 0 in b.strides) and (b == 0.5).any():
        return xp.where(b == 0.5, xp.where(a == -math.inf, -a, result + 0), result)
    return result
