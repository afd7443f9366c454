"""Kernels that sort, search and find unique values.

The standard does not say where NaN goes in a sort, so these kernels never pass one to the library.
"""

import math
from typing import Any

from tensord.spec import dtypes
from tensord.spec.ops.sorting import COMPARISON
from tensord.spec.tensor import TensorType
from tensord_service.kernels.array_api.indexing import checked_indices, nonzero_indices
from tensord_service.kernels.namespace import Function, Namespace, Native


def _sort_keys(ns: Namespace, x: Native) -> list[Native]:
    """Return the arrays to sort by, with the least significant first."""
    xp, x = ns.xp, ns.widen(x)
    dtype = ns.dtype_of(x)
    parts = [xp.imag(x), xp.real(x)] if dtype in dtypes.COMPLEXES else [x]
    if dtypes.is_inexact(dtype) and xp.any(is_nan := xp.isnan(x)):
        return [*[xp.where(is_nan, 0.0, part) for part in parts], ns.widen(is_nan)]
    return parts


def _argsort(ns: Namespace, x: Native, axis: int = 0, descending: bool = False, stable: bool = True) -> Native:
    xp, order = ns.xp, None
    for key in _sort_keys(ns, x):
        key = key if order is None else xp.take_along_axis(key, order, axis=axis)
        step = xp.argsort(key, axis=axis, descending=descending, stable=True)
        order = step if order is None else xp.take_along_axis(order, step, axis=axis)
    return order


def _sort(ns: Namespace, result: TensorType, x: Native, axis: int, **settings: bool) -> Native:
    return ns.xp.take_along_axis(x, _argsort(ns, x, axis, **settings), axis=axis)


def _flatten_and_promote(ns: Namespace, *operands: Any) -> list[Native]:
    dtype = dtypes.compute_dtype(COMPARISON.dtypes(*map(ns.type_of, operands))[0])
    return [ns.flatten(ns.widen(ns.cast(operand, dtype))) for operand in operands]


def _searchsorted(ns: Namespace, result: TensorType, x1: Native, x2: Any, side: str, sorter: Native) -> Native:
    xp = ns.xp
    if sorter is not None:
        x1 = xp.take(x1, checked_indices(ns, sorter, 0, x1.shape[0]))
    ordered, queries = _flatten_and_promote(ns, x1, x2)
    if ns.dtype_of(ordered) not in dtypes.FLOATS:
        return xp.reshape(xp.searchsorted(ordered, queries, side=side), result.shape)
    non_nan_count, is_nan = int(xp.count_nonzero(ordered == ordered)), xp.isnan(queries)
    indices = xp.searchsorted(ordered[:non_nan_count], xp.where(is_nan, math.inf, queries), side=side)
    return xp.reshape(xp.where(is_nan, non_nan_count if side == "left" else ordered.shape[0], indices), result.shape)


def _isin(ns: Namespace, result: TensorType, x1: Any, x2: Any, invert: bool) -> Native:
    xp, (queries, candidates) = ns.xp, _flatten_and_promote(ns, x1, x2)
    count = candidates.shape[0]
    if not result.size:
        return ns.zeros(result.shape, dtypes.bool_)
    _, first, inverse, _ = _unique(ns, xp.concat([candidates, queries]))
    is_found = xp.take(first, inverse[count:]) < count
    return xp.reshape(~is_found if invert else is_found, result.shape)


def _unique(ns: Namespace, x: Native, *, needs_inverse: bool = True) -> tuple[Native, Native, Native, Native]:
    """Return the sorted unique values, the index of each one's first occurrence, the inverse indices and the counts."""
    xp, flat = ns.xp, ns.flatten(x)
    if not (count := flat.shape[0]):
        return flat, ns.arange(0), ns.zeros(x.shape, dtypes.int64), ns.arange(0)
    order = _argsort(ns, flat)
    ordered = xp.take(flat, order)
    is_first = (ordered != xp.roll(ordered, 1)) | (ns.arange(count) == 0)
    starts = ns.flatnonzero(is_first)
    counts = xp.diff(xp.concat([starts, ns.arange(1) + count]))
    inverse = None
    if needs_inverse:
        groups = xp.cumulative_sum(ns.cast(is_first, dtypes.int64)) - 1
        inverse = xp.reshape(xp.take(groups, xp.argsort(order)), x.shape)
    return xp.take(ordered, starts), xp.take(order, starts), inverse, counts


FUNCTIONS: dict[str, Function] = {
    "sort": _sort,
    "argsort": lambda ns, result, x, **settings: _argsort(ns, x, **settings),
    "searchsorted": _searchsorted,
    "isin": _isin,
    "nonzero": lambda ns, result, x: nonzero_indices(ns, ns.cast(x, dtypes.bool_)),
    "unique_all": lambda ns, result, x: _unique(ns, x),
    "unique_inverse": lambda ns, result, x: _unique(ns, x)[::2],
    "unique_counts": lambda ns, result, x: _unique(ns, x, needs_inverse=False)[::3],
    "unique_values": lambda ns, result, x: _unique(ns, x, needs_inverse=False)[0],
}
