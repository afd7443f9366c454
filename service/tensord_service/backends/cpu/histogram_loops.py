"""The Numba loops of `histogram` and `bincount`. Each adds the weights of one block of elements to `totals`."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from tensord.spec.dtypes import Array, DType

_SEARCHES = 256


def signature(dtype: DType, total_dtype: DType, has_edges: bool) -> tuple[Any, ...]:
    """The weights may have any stride, so that a count is the sum of a broadcast 1."""
    values = numba.types.Array(numba.from_dtype(dtype), 1, "C", readonly=True)
    weights = numba.types.Array(numba.from_dtype(total_dtype), 1, "A", readonly=True)
    return (*[values] * (1 + has_edges), weights, numba.from_dtype(total_dtype)[::1])


def by_value() -> Callable[..., None]:
    """Return the loop for elements that are the numbers of their bins. The caller has checked their range."""

    def loop(x: Array, weights: Array, totals: Array) -> None:
        for i in range(x.size):
            totals[np.uint64(x[i])] += weights[i]

    return loop


def by_position() -> Callable[..., None]:
    """Return the loop for bins of about equal width. It estimates each bin, and corrects that by the edges."""

    def loop(edges: Array, x: Array, weights: Array, totals: Array) -> None:
        one, last = np.uint64(1), np.uint64(totals.size - 1)  # Numba tests a signed index for being negative.
        low, high, origin = edges[0], edges[-1], np.float64(edges[0])
        scale = totals.size / (np.float64(high) - origin)
        for i in range(x.size):
            value = x[i]
            if low <= value <= high:
                position = min(np.uint64(np.int64((np.float64(value) - origin) * scale)), last)
                while value < edges[position]:
                    position -= one
                while position < last and value >= edges[position + one]:
                    position += one
                totals[position] += weights[i]

    return loop


def by_search() -> Callable[..., None]:
    """Return the loop for any ascending edges. Many binary searches advance together, so none waits for a load."""

    def loop(edges: Array, x: Array, weights: Array, totals: Array) -> None:
        low, high, positions = edges[0], edges[-1], np.empty(_SEARCHES, np.uint64)
        for start in range(0, x.size, _SEARCHES):
            values, terms, size = x[start : start + _SEARCHES], weights[start : start + _SEARCHES], totals.size
            positions[:] = 0
            while size > 1:
                half = np.uint64(size // 2)
                for i in range(values.size):
                    positions[i] += half * np.uint64(edges[positions[i] + half] <= values[i])
                size -= size // 2
            for i in range(values.size):
                if low <= values[i] <= high:
                    totals[positions[i]] += terms[i]

    return loop
