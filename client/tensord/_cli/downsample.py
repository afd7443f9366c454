"""Downsample a series for a plot without changing how it looks, by keeping a few points in each narrow bucket of x."""

import numpy as np

from tensord.spec.dtypes import Array

BUCKETS = 2000  # This is more than a panel's width in pixels.


def _bucket_starts(x: Array, buckets: int) -> Array:
    """Return the index of the first point in each non-empty bucket. `x` must be monotonic."""
    along = x if x[0] <= x[-1] else -x
    edges = np.linspace(along[0], along[-1], buckets, endpoint=False)
    return np.unique(np.searchsorted(along, edges))


def downsample_line(x: Array, y: Array) -> tuple[Array, Array]:
    """Keep each bucket's first, lowest, highest and last value, so that no spike is lost. NaN breaks the line."""
    if len(x) <= 4 * BUCKETS:
        return x, y
    first = _bucket_starts(x, BUCKETS)
    last = np.append(first[1:], len(x)) - 1
    low, high = np.fmin.reduceat(y, first), np.fmax.reduceat(y, first)
    opening, closing = (np.where(np.isnan(y[end]), low, y[end]) for end in (first, last))
    xs, ys = [x[first], x[first], x[last], x[last]], [opening, low, high, closing]
    return np.stack(xs, axis=1).ravel(), np.stack(ys, axis=1).ravel()


def downsample_marks(x: Array, is_marked: Array) -> Array:
    """Return the indices of the marked points. If there are many, keep only the first and last in each bucket."""
    marked = np.flatnonzero(is_marked)
    if len(marked) <= 2 * BUCKETS:
        return marked
    first = _bucket_starts(x[marked], BUCKETS)
    kept: Array = marked[np.union1d(first, np.append(first[1:], len(marked)) - 1)]
    return kept
