"""Kernels that reduce a tensor along some of its dims."""

from functools import partial
from typing import Any

from tensord.spec import dtypes
from tensord.spec.sizes import wrap_axes
from tensord.spec.tensor import Axes, TensorType
from tensord_service.kernels.accumulation import accurate_sum
from tensord_service.kernels.namespace import Function, Namespace, Native


def _reduce(ns: Namespace, name: str, result: TensorType, x: Native, axis: Axes, **settings: Any) -> Native:
    """Call the library's reduction `name`, and give the result its expected shape."""
    axes = wrap_axes(axis, x.ndim)
    return ns.xp.reshape(getattr(ns.xp, name)(x, axis=axes, **settings) if axes else x, result.shape)


def _sum(ns: Namespace, result: TensorType, x: Native, axis: Axes, **settings: Any) -> Native:
    x, accumulator = ns.prepare_accumulation(x, result.dtype)
    if not dtypes.is_inexact(result.dtype):
        return _reduce(ns, "sum", result, x, axis, dtype=ns.dtype(accumulator))
    return ns.xp.reshape(accurate_sum(ns.xp, x, wrap_axes(axis, x.ndim), ns.dtype(accumulator)), result.shape)


def _prod(ns: Namespace, result: TensorType, x: Native, axis: Axes, **settings: Any) -> Native:
    x, accumulator = ns.prepare_accumulation(x, result.dtype)
    return _reduce(ns, "prod", result, x, axis, dtype=ns.dtype(accumulator))


def _extreme(name: str, ns: Namespace, result: TensorType, x: Native, axis: Axes, keepdims: bool) -> Native:
    return _reduce(ns, name, result, ns.widen(x), axis)


def _logical(name: str, ns: Namespace, result: TensorType, x: Native, axis: Axes, keepdims: bool) -> Native:
    return _reduce(ns, name, result, ns.cast(x, dtypes.bool_), axis)


def _arg_extreme(name: str, ns: Namespace, result: TensorType, x: Native, axis: int | None, keepdims: bool) -> Native:
    """Find the index of the first NaN if there is one, and otherwise that of the first extreme."""
    xp, x = ns.xp, ns.widen(x)
    x, axis = (ns.flatten(x), 0) if axis is None else (x, axis)
    indices = getattr(xp, name)(x, axis=axis)
    if ns.dtype_of(x) in dtypes.FLOATS:
        is_nan = xp.isnan(x)
        indices = xp.where(xp.any(is_nan, axis=axis), xp.argmax(ns.widen(is_nan), axis=axis), indices)
    return xp.reshape(indices, result.shape)


FUNCTIONS: dict[str, Function] = {
    "sum": _sum,
    "prod": _prod,
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{name: partial(_arg_extreme, name) for name in ("argmax", "argmin")},
    **{name: partial(_logical, name) for name in ("any", "all")},
}
