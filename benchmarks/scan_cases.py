"""Segmented and resumed scans for the benchmarks, and the check of a scan against NumPy."""

import itertools

import numpy as np

from tensord.spec.dtypes import Array

SEGMENT = 1000  # elements, on average
_OFFSET = 7
_CHECKED_SEGMENTS = 64


def options(op: str, shape: tuple[int, ...], dim: int) -> dict[str, dict[str, Array]]:
    """Return the extra arguments of each case. `reset` has the shape of `x` for the last dim, and else one column."""
    along = (np.random.default_rng(0).random(shape[dim]) < 1 / SEGMENT).reshape(-1, *[1] * (len(shape) - dim - 1))
    carry = np.zeros((*shape[:dim], 3, *shape[dim + 1 :]))
    accumulator, _, offset = np.split(carry, 3, dim)
    accumulator[...], offset[...] = np.inf if op == "cummin" else 0, _OFFSET
    reset = np.broadcast_to(along, shape).copy() if along.ndim == 1 else along
    return {"segmented": {"reset": reset}, "resumed": {"carry": carry}}


def check(
    op: str, x: Array, dim: int, results: list[Array], reset: Array | None = None, carry: Array | None = None
) -> None:
    """Check a `cummin` or `cumsum` with arguments from `options`. Of many segments, an even sample is checked."""
    starts = [] if reset is None else np.flatnonzero(np.moveaxis(reset, dim, -1)[(0,) * (x.ndim - 1)]).tolist()
    segments = list(itertools.pairwise([0, *starts, x.shape[dim]]))
    for begin, end in segments[:: len(segments) // _CHECKED_SEGMENTS + 1]:
        span = (*[slice(None)] * dim, slice(begin, end))
        part = x[span]
        if op == "cumsum":
            np.testing.assert_allclose(results[0][span], part.cumsum(dim, np.float64), rtol=1e-6, atol=1e-2)
            continue
        lowest = np.minimum.accumulate(part, dim)
        first = begin + (0 if carry is None else _OFFSET)
        positions = np.arange(first, first + end - begin).reshape(-1, *[1] * (x.ndim - dim - 1))
        np.testing.assert_array_equal(results[0][span], lowest)
        np.testing.assert_array_equal(
            results[1][span], np.maximum.accumulate(np.where(part == lowest, positions, 0), dim)
        )
