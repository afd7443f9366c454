"""The primitives that are a few lines each: creation, casts, views, reductions, products and transforms."""

import math
from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.sizes import wrap_axes
from tensord.spec.tensor import Axes, TensorType
from tensord_service.kernels.accumulation import accurate_matmul, accurate_sum
from tensord_service.kernels.namespace import Function, Namespace, Native


def _full(ns: Namespace, result: TensorType, fill_value: Any, **settings: Any) -> Native:
    spread = ns.xp.broadcast_to(ns.cast(fill_value, result.dtype), result.shape)
    return ns.xp.asarray(spread, copy=True)


def progression(result: TensorType, start: float, stop: float | None, step: float) -> tuple[float, float, DType]:
    """The first element and the step of an `arange`, and the dtype in which to compute with them."""
    start = 0 if stop is None else start
    if not (isinstance(start, int) and isinstance(step, int) and result.dtype in dtypes.INTEGERS):
        return float(start), float(step), dtypes.float64
    # Arithmetic that wraps, since uint64 has values that int64 lacks.
    start, step = ((number + 2**63) % 2**64 - 2**63 for number in (start, step))
    return start, step, dtypes.int64


def arange(ns: Namespace, result: TensorType, dtype: Any, offset: int = 0, **bounds: Any) -> Native:
    """With `offset`, the result is a part of the range, from that position on."""
    start, step, computed = progression(result, **bounds)
    if (start, step, computed) == (0, 1, dtypes.int64):
        return ns.arange(offset + result.shape[0], offset)
    return ns.arange(offset + result.shape[0], offset, computed) * step + start  # NumPy reuses an unnamed temporary


def summable(ns: Namespace, x: Any, dtype: DType) -> Native:
    """`x` cast to `dtype`, and then to that in which such are added and multiplied. Integers wrap alike in any."""
    return ns.cast(ns.cast(x, dtype), dtypes.working(dtype) if dtypes.is_inexact(dtype) else dtypes.int64)


def _reduced(ns: Namespace, name: str, x: Native, axis: Axes, result: TensorType) -> Native:
    axes = wrap_axes(axis, x.ndim)
    return ns.xp.reshape(getattr(ns.xp, name)(x, axis=axes) if axes else x, result.shape)


def _with_accumulator(ns: Namespace, x: Native, dtype: DType) -> tuple[Native, DType]:
    """The operand of a sum or product, and the dtype to accumulate it in."""
    x, double = summable(ns, x, dtype), dtypes.double(dtype)
    return x, double if dtypes.is_inexact(dtype) and double in ns.dtypes else ns.dtype_of(x)


def _sum(ns: Namespace, result: TensorType, x: Native, axis: Axes, **settings: Any) -> Native:
    x, accumulator = _with_accumulator(ns, x, result.dtype)
    if not dtypes.is_inexact(result.dtype):
        return _reduced(ns, "sum", x, axis, result)
    return ns.xp.reshape(accurate_sum(ns.xp, x, wrap_axes(axis, x.ndim), ns.dtype(accumulator)), result.shape)


def _prod(ns: Namespace, result: TensorType, x: Native, axis: Axes, **settings: Any) -> Native:
    return _reduced(ns, "prod", ns.cast(*_with_accumulator(ns, x, result.dtype)), axis, result)


def _extreme(name: str) -> Function:
    return lambda ns, result, x, axis, keepdims: _reduced(ns, name, ns.widened(x), axis, result)


def _truth(name: str) -> Function:
    return lambda ns, result, x, axis, keepdims: _reduced(ns, name, ns.cast(x, dtypes.bool_), axis, result)


def _position(name: str) -> Function:
    def function(ns: Namespace, result: TensorType, x: Native, axis: int | None, keepdims: bool) -> Native:
        xp, x = ns.xp, ns.widened(x)
        x, axis = (ns.flat(x), 0) if axis is None else (x, axis)
        found = getattr(xp, name)(x, axis=axis)
        if ns.dtype_of(x) in dtypes.FLOATS:
            is_nan = xp.isnan(x)
            found = xp.where(xp.any(is_nan, axis=axis), xp.argmax(ns.widened(is_nan), axis=axis), found)
        return xp.reshape(found, result.shape)

    return function


def _where(ns: Namespace, result: TensorType, condition: Native, x1: Any, x2: Any) -> Native:
    return ns.xp.where(ns.cast(condition, dtypes.bool_), ns.cast(x1, result.dtype), ns.cast(x2, result.dtype))


def _real(ns: Namespace, result: TensorType, x: Native) -> Native:
    return ns.xp.real(x) if ns.dtype_of(x) in dtypes.COMPLEXES else x


def _imag(ns: Namespace, result: TensorType, x: Native) -> Native:
    return ns.xp.imag(x) if ns.dtype_of(x) in dtypes.COMPLEXES else ns.zeros(result.shape, result.dtype)


def _make_complex(ns: Namespace, result: TensorType, real: Native, imag: Native) -> Native:
    """The sum of (real, -0.0) and (-0.0, imag), since adding -0.0 changes no number."""
    xp, dtype = ns.xp, result.dtype
    real, imag = (ns.cast(part, dtypes.real_of(dtype)) for part in (real, imag))
    size = xp.abs(imag)
    below = ns.cast(-size, dtype) * 1j  # (-0.0, -size), but for these three
    for is_special, special in ((size == 0, -0.0), (xp.isinf(size), -math.inf), (xp.isnan(size), math.nan)):
        below = xp.where(is_special, ns.cast(complex(-0.0, special), dtype), below)
    return xp.add(xp.conj(ns.cast(real, dtype)), xp.where(xp.signbit(imag), below, xp.conj(below)))


def _concat(ns: Namespace, result: TensorType, arrays: tuple[Native, ...], axis: int | None) -> Native:
    """An empty operand's strides are arbitrary, and must not decide the result's layout."""
    parts = [x for x in arrays if 0 not in x.shape] or arrays
    return ns.xp.concat([ns.cast(x, result.dtype) for x in parts], axis=axis)


def _matmul(ns: Namespace, result: TensorType, x1: Native, x2: Native) -> Native:
    a, b = summable(ns, x1, result.dtype), summable(ns, x2, result.dtype)
    return accurate_matmul(ns.xp, a, b, result.shape) if dtypes.is_inexact(result.dtype) else ns.xp.matmul(a, b)


def _transform(name: str, is_of_reals: bool = False) -> Function:
    def function(ns: Namespace, result: TensorType, x: Native, n: int | None, axis: int, norm: str) -> Native:
        if 0 in x.shape:  # no signal, or one that is all padding
            return ns.zeros(result.shape, result.dtype)
        dtype = dtypes.complex_of(result.dtype)
        x = ns.cast(x, dtypes.real_of(dtype) if is_of_reals else dtype)
        return getattr(ns.xp.fft, name)(x, n=n, axis=axis, norm=norm)

    return function


FUNCTIONS: dict[str, Function] = {
    "sum": _sum,
    "prod": _prod,
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    **{name: _truth(name) for name in ("any", "all")},
    **{f"fft.{name}": _transform(name) for name in ("fft", "ifft", "irfft")},
    "fft.rfft": _transform("rfft", is_of_reals=True),
    # The standard has no layouts.
    **dict.fromkeys(("astype", "contiguous"), lambda ns, result, x, **settings: x),
    "reshape": lambda ns, result, x, **settings: ns.xp.reshape(x, result.shape),
    "broadcast_to": lambda ns, result, x, shape: ns.xp.broadcast_to(x, result.shape),
    "permute_dims": lambda ns, result, x, axes: ns.xp.permute_dims(x, wrap_axes(axes, x.ndim)),
    "full": _full,
    "arange": arange,
    "where": _where,
    "real": _real,
    "imag": _imag,
    "make_complex": _make_complex,
    "concat": _concat,
    "matmul": _matmul,
}
