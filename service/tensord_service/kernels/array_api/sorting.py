"""Sorting, searching and sets. The standard gives NaN no place in a sort, so the library never sees one."""

import math
from typing import Any

from tensord.spec import dtypes
from tensord.spec.ops.sorting import COMPARISON
from tensord.spec.tensor import TensorType
from tensord_service.kernels.array_api.indexing import in_range, unravelled
from tensord_service.kernels.namespace import Function, Namespace, Native


def _keys(ns: Namespace, x: Native) -> list[Native]:
    """What to sort by, the least significant first."""
    xp, x = ns.xp, ns.widened(x)
    dtype = ns.dtype_of(x)
    parts = [xp.imag(x), xp.real(x)] if dtype in dtypes.COMPLEXES else [x]
    if dtypes.is_inexact(dtype) and xp.any(is_nan := xp.isnan(x)):
        return [*[xp.where(is_nan, 0.0, part) for part in parts], ns.widened(is_nan)]
    return parts


def _order(ns: Namespace, x: Native, axis: int = 0, descending: bool = False, stable: bool = True) -> Native:
    xp, order = ns.xp, None
    for key in _keys(ns, x):
        key = key if order is None else xp.take_along_axis(key, order, axis=axis)
        step = xp.argsort(key, axis=axis, descending=descending, stable=True)
        order = step if order is None else xp.take_along_axis(order, step, axis=axis)
    return order


def _sort(ns: Namespace, result: TensorType, x: Native, axis: int, **settings: bool) -> Native:
    return ns.xp.take_along_axis(x, _order(ns, x, axis, **settings), axis=axis)


def _compared(ns: Namespace, *operands: Any) -> list[Native]:
    """Flat, and in one dtype."""
    dtype = dtypes.compute_dtype(COMPARISON.dtypes(*map(ns.type_of, operands))[0])
    return [ns.flat(ns.widened(ns.cast(operand, dtype))) for operand in operands]


def _searchsorted(ns: Namespace, result: TensorType, x1: Native, x2: Any, side: str, sorter: Native) -> Native:
    xp = ns.xp
    line, sought = _compared(ns, x1 if sorter is None else xp.take(x1, in_range(ns, sorter, 0, x1.shape[0])), x2)
    if ns.dtype_of(line) not in dtypes.FLOATS:
        return xp.reshape(xp.searchsorted(line, sought, side=side), result.shape)
    numbers, is_nan = int(xp.count_nonzero(line == line)), xp.isnan(sought)
    found = xp.searchsorted(line[:numbers], xp.where(is_nan, math.inf, sought), side=side)
    return xp.reshape(xp.where(is_nan, numbers if side == "left" else line.shape[0], found), result.shape)


def _isin(ns: Namespace, result: TensorType, x1: Any, x2: Any, invert: bool) -> Native:
    xp, (sought, among) = ns.xp, _compared(ns, x1, x2)
    count = among.shape[0]
    if not result.size:
        return ns.zeros(result.shape, dtypes.bool_)
    _, first, inverse, _ = _unique(ns, xp.concat([among, sought]))
    is_among = xp.take(first, inverse[count:]) < count
    return xp.reshape(~is_among if invert else is_among, result.shape)


def _unique(ns: Namespace, x: Native, *, needs_inverse: bool = True) -> tuple[Native, Native, Native, Native]:
    xp, flat = ns.xp, ns.flat(x)
    if not (count := flat.shape[0]):
        return flat, ns.arange(0), ns.zeros(x.shape, dtypes.int64), ns.arange(0)
    order = _order(ns, flat)
    ordered = xp.take(flat, order)
    is_first = (ordered != xp.roll(ordered, 1)) | (ns.arange(count) == 0)
    starts = ns.positions(is_first)
    counts = xp.diff(xp.concat([starts, ns.arange(1) + count]))
    inverse = None
    if needs_inverse:
        groups = xp.cumulative_sum(ns.cast(is_first, dtypes.int64)) - 1
        inverse = xp.reshape(xp.take(groups, xp.argsort(order)), x.shape)
    return xp.take(ordered, starts), xp.take(order, starts), inverse, counts


FUNCTIONS: dict[str, Function] = {
    "sort": _sort,
    "argsort": lambda ns, result, x, **settings: _order(ns, x, **settings),
    "searchsorted": _searchsorted,
    "isin": _isin,
    "nonzero": lambda ns, result, x: unravelled(ns, ns.cast(x, dtypes.bool_)),
    "unique_all": lambda ns, result, x: _unique(ns, x),
    "unique_inverse": lambda ns, result, x: _unique(ns, x)[::2],
    "unique_counts": lambda ns, result, x: _unique(ns, x, needs_inverse=False)[::3],
    "unique_values": lambda ns, result, x: _unique(ns, x, needs_inverse=False)[0],
}
