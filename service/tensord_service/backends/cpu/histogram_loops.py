"""The Numba loops of `histogram` and `bincount`. Each adds the weights of one block of elements to `totals`."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from tensord.spec.dtypes import Array, DType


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


def by_edges() -> Callable[..., None]:
    """Return the loop for two or more ascending edges.

    It guesses each bin as if the bins were equal, and searches only if the edges show that the guess is wrong.
    """

    def loop(edges: Array, x: Array, weights: Array, totals: Array) -> None:
        one, count = np.uint64(1), np.uint64(totals.size)  # Numba tests a signed index for being negative.
        low, high, last = edges[0], edges[count], np.float64(totals.size - 1)
        origin = np.float64(low)
        scale = totals.size / (np.float64(high) - origin)
        for i in range(x.size):
            value = x[i]
            if not low <= value <= high:
                continue
            guess = (np.float64(value) - origin) * scale
            position = np.uint64(np.int64(guess if guess < last else last))  # An infinite edge makes the guess NaN.
            if (value < edges[position]) | (value >= edges[position + one]):
                position, size = np.uint64(0), count
                while size > one:
                    half = size >> one
                    position += half * np.uint64(edges[position + half] <= value)
                    size -= half
            totals[position] += weights[i]

    return loop
