"""The ops that others are built from. The records of those others have more cases for them."""

import itertools

import numpy as np

from tensord.spec.ops import statistic_steps
from tests.ops.dtype_rules import FLOAT64, INEXACT, INT64, REAL, cast, double, real_of, rounded, wide
from tests.ops.record import EQUAL, MATRIX, SUMMED, VECTOR, WHOLES, Invalid, OutOfRange, Record, fails, refuses
from tests.ops.records.statistics import eighths, numpy_histogram
from tests.ops.samples import call


def _order_samples(draw, dtype):
    for rows, length, rank_rows in [(4, 9, 4), (4, 9, 1), (1, 9, 3), (0, 9, 1), (3, 9000, 3)]:
        yield call(draw.edgy((rows, length), dtype), draw((rank_rows, 5), INT64, -length, length - 1))
    yield call(draw.spiked((2, 9000), dtype), np.array([[0, 1, 4500, 4501, 8998, 8999]]))


def _bin_total_samples(draw, dtype):
    for size in (20, 0, 9000):
        yield call(draw.edgy((size,), dtype), np.array([-2.5, 0, 1, 7]))
        yield call(draw((size,), dtype), np.array([-1, 1, 3]), eighths(draw, size, FLOAT64))


def _pair_samples(draw, dtype):
    for shape in [(4, 9), (2, 0), (0, 3)]:
        operands = draw(shape, dtype), draw.rng.random(shape) < 0.8, draw.rng.random(shape[:1] * 2) < 0.6
        yield from (call(*operands), call(*operands, draw(shape[1:], FLOAT64, 1, 2)))


def _pair_moments(x, present, pairs, weights=None):
    products, squares = np.zeros((2, *pairs.shape), double(x).dtype)
    for i, j in itertools.product(range(len(x)), repeat=2):
        if pairs[i, j] and (shared := present[i] & present[j]).any():
            shares = np.ones(shared.sum()) if weights is None else weights[shared]
            sums = np.cov(double(x)[[i, j]][:, shared], bias=True, aweights=shares) * shares.sum()
            squares[i, j], products[i, j] = sums[0]
    return rounded(products, x.dtype), rounded(squares.real, real_of(x.dtype))


RECORDS = {
    "order_statistics": Record(
        REAL,
        _order_samples,
        lambda x, ranks: cast(np.take_along_axis(np.sort(wide(x)), ranks, 1), x.dtype),
        EQUAL,
        [refuses(Invalid, "must be a matrix", VECTOR, WHOLES), fails(OutOfRange, "index 3", MATRIX, WHOLES[None] + 1)],
        statistic_steps.order_statistics,
    ),
    "bin_edges": Record(
        REAL,
        lambda draw, dtype: (call(draw((9,), dtype), *bins) for bins in [(3,), (7, (-1, 0.1)), (np.arange(4),)]),
        lambda *args: numpy_histogram(*args)[1],
        EQUAL,
        function=statistic_steps.bin_edges,
    ),
    "bin_totals": Record(
        REAL,
        _bin_total_samples,
        lambda x, edges, weights=None: numpy_histogram(x, edges, weights=weights)[0],
        SUMMED,
        [refuses(Invalid, "edges is empty", VECTOR, VECTOR[:0])],
        statistic_steps.bin_totals,
    ),
    "pair_moments": Record(
        INEXACT,
        _pair_samples,
        _pair_moments,
        SUMMED,
        [refuses(Invalid, "pairs has shape (2, 3)", MATRIX, MATRIX, MATRIX)],
        statistic_steps.pair_moments,
    ),
}
