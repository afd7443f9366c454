"""Kernels that reduce a tensor along some of its dims."""

from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.sizes import wrap_axes
from tensord.spec.tensor import Axes, TensorType
from tensord_service.kernels.accumulation import accurate_sum
from tensord_service.kernels.namespace import Function, Namespace, Native


def summable(ns: Namespace, x: Any, dtype: DType) -> Native:
    """`x` cast to `dtype`, and then to that in which such are added and multiplied. Integers wrap alike in any."""
    return ns.cast(ns.cast(x, dtype), dtypes.compute_dtype(dtype) if dtypes.is_inexact(dtype) else dtypes.int64)


def _reduced(ns: Namespace, name: str, x: Native, axis: Axes, result: TensorType) -> Native:
    axes = wrap_axes(axis, x.ndim)
    return ns.xp.reshape(getattr(ns.xp, name)(x, axis=axes) if axes else x, result.shape)


def _with_accumulator(ns: Namespace, x: Native, dtype: DType) -> tuple[Native, DType]:
    """The operand of a sum or product, and the dtype to accumulate it in."""
    x, double = summable(ns, x, dtype), dtypes.to_double(dtype)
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


FUNCTIONS: dict[str, Function] = {
    "sum": _sum,
    "prod": _prod,
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    **{name: _truth(name) for name in ("any", "all")},
}
