"""Kernels of `bincount`, and of the internal ops behind the other statistics."""

import math
from functools import partial
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import InvalidArgumentError, TooLargeError
from tensord.spec.ops.statistic_steps import MAX_BINS
from tensord.spec.tensor import TensorType
from tensord_service.dispatch import hooks
from tensord_service.kernels.accumulation import accurate_sum
from tensord_service.kernels.array_api import indexing
from tensord_service.kernels.namespace import Function, Namespace, Native, is_array


def _extremes(ns: Namespace, x: Native) -> tuple[Any, Any]:
    """Return the smallest and the largest element as Python numbers. A NaN makes both NaN."""
    x, number = ns.widen(x), float if dtypes.is_inexact(ns.dtype_of(x)) else int
    return number(ns.xp.min(x)), number(ns.xp.max(x))


def _copy(ns: Namespace, x: Native) -> Native:
    """Return a row-major copy."""
    return ns.xp.reshape(ns.xp.concat([ns.flatten(x)]), tuple(x.shape))


def _bin_edges(ns: Namespace, result: TensorType, x: Native, bins: Any, range: Any) -> Native:
    """NumPy computes equal bins on the host, so that an element on an edge is in the same bin on every device."""
    if is_array(bins):
        edges = ns.widen(bins)
        if not ns.xp.all(edges == edges) or not ns.xp.all(edges[: result.size - 1] <= ns.xp.roll(edges, -1)[:-1]):
            raise InvalidArgumentError("the edges in bins must be in ascending order, and must not be NaN")
        return _copy(ns, bins)

    range = range or ((0, 1) if 0 in x.shape else None)
    low, high = range or _extremes(ns, x)
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InvalidArgumentError(
            f"the elements run from {low} to {high}, which cannot be split into bins; give a finite range"
        )
    try:
        with np.errstate(all="ignore"):
            bounds = range and (float(low), float(high))
            edges = np.histogram_bin_edges(np.array([low, high], result.dtype), bins, bounds)
        if np.isfinite(edges).all():
            return ns.from_host(edges)
    except ValueError:  # Two edges are equal.
        pass
    raise InvalidArgumentError(
        f"{NAMES[result.dtype]} cannot hold the edges of {bins} equal bins from {low} to {high}; use fewer bins, "
        "another range or a wider dtype, or give the edges"
    )


def bincount_length(ns: Namespace, x: Native, minlength: int) -> int:
    """Check the values of `x`, and return the length of the result of `bincount`."""
    least, greatest = _extremes(ns, x) if x.shape[0] else (0, -1)
    if least < 0:
        raise InvalidArgumentError(f"x holds {least}; use 0 or more")
    if greatest >= MAX_BINS:
        raise TooLargeError(f"x holds {greatest}, and there may be at most 2^28 bins; use unique_counts")
    return int(max(greatest + 1, minlength))


def bincount(
    scatter_add: Function, ns: Namespace, result: TensorType, x: Native, weights: Native, minlength: int
) -> Native:
    totals = TensorType((bincount_length(ns, x, minlength),), result.dtype)
    zeros, terms = ns.zeros(totals.shape, totals.dtype), 1 if weights is None else weights
    return scatter_add(ns, totals, zeros, 0, ns.cast(x, dtypes.int64), terms)


def _pair_moments(
    ns: Namespace, result: TensorType, x: Native, present: Native, pairs: Native, weights: Native
) -> tuple[Native, Native]:
    """Work on one row and its partners at a time, so that the temporaries are no larger than `x`."""
    xp, x, present, pairs = ns.xp, ns.widen(x), ns.cast(present, dtypes.bool_), ns.cast(pairs, dtypes.bool_)
    dtype = ns.dtype_of(x)
    if not x.shape[1] or not xp.any(pairs):
        return ns.zeros(result.shape, dtype), ns.zeros(result.shape, dtypes.real_of(dtype))

    weights = ns.cast(1.0 if weights is None else weights, dtype)
    zeros = ns.zeros((2, result.shape[0]), dtype)
    rows = []
    for i in range(result.shape[0]):
        hooks.request.get().check()
        if not (partners := ns.flatnonzero(pairs[i, :])).shape[0]:
            rows.append(zeros)
            continue
        shared = present[i, :] & xp.take(present, partners, axis=0)
        moments = _shared_moments(ns, x[i, :], xp.take(x, partners, axis=0), shared, weights)
        positions = xp.where(pairs[i, :], xp.cumulative_sum(ns.cast(pairs[i, :], dtypes.int64)) - 1, 0)
        rows.append(xp.where(pairs[i, :], xp.take(moments, positions, axis=1), zeros))

    stacked = xp.stack(rows, axis=1)
    squares = xp.real(stacked[1, ...]) if dtype in dtypes.COMPLEXES else stacked[1, ...]
    return _copy(ns, stacked[0, ...]), _copy(ns, squares)


def _shared_moments(ns: Namespace, row: Native, partners: Native, shared: Native, weights: Native) -> Native:
    """Return the `products` and the `squares` of one row with each of its partners, as the two rows of a matrix."""
    xp, dtype = ns.xp, ns.dtype_of(row)
    zero = ns.zeros((), dtype)
    conj = xp.conj if dtype in dtypes.COMPLEXES else lambda x: x

    def total(terms: Native) -> Native:
        return accurate_sum(xp, xp.where(shared, terms * weights, zero), (1,), ns.dtype(dtype))

    count = total(zero + 1)
    for _ in range(2):  # The second subtraction removes the rounding error of the first mean.
        row, partners = row - total(row) / count, partners - total(partners) / count
    return xp.stack([total(row * conj(other))[:, 0] for other in (partners, row)])


FUNCTIONS: dict[str, Function] = {
    "bin_edges": _bin_edges,
    "bincount": partial(bincount, indexing.FUNCTIONS["scatter_add"]),
    "pair_moments": _pair_moments,
}
