"""Fewer points for the same picture: of those that share a sliver of the width, only some can be seen."""

import numpy as np

from tensord.spec.dtypes import Array

SLIVERS = 2000  # more than a panel has pixels


def _starts(x: Array, slivers: int) -> Array:
    """The first point in each sliver that has any. `x` runs one way."""
    along = x if x[0] <= x[-1] else -x
    edges = np.linspace(along[0], along[-1], slivers, endpoint=False)
    return np.unique(np.searchsorted(along, edges))


def thinned_line(x: Array, y: Array) -> tuple[Array, Array]:
    """Each sliver keeps its first, lowest, highest and last value, so no spike is lost. NaN is a break."""
    if len(x) <= 4 * SLIVERS:
        return x, y
    first = _starts(x, SLIVERS)
    last = np.append(first[1:], len(x)) - 1
    low, high = np.fmin.reduceat(y, first), np.fmax.reduceat(y, first)
    opening, closing = (np.where(np.isnan(y[end]), low, y[end]) for end in (first, last))
    xs, ys = [x[first], x[first], x[last], x[last]], [opening, low, high, closing]
    return np.stack(xs, axis=1).ravel(), np.stack(ys, axis=1).ravel()


def thinned_marks(x: Array, is_marked: Array) -> Array:
    """The positions of the marks: of many, the first and the last in each sliver."""
    marked = np.flatnonzero(is_marked)
    if len(marked) <= 2 * SLIVERS:
        return marked
    first = _starts(x[marked], SLIVERS)
    kept: Array = marked[np.union1d(first, np.append(first[1:], len(marked)) - 1)]
    return kept
