"""Quantiles, histograms and correlations, against NumPy in double precision and against exact fractions."""

import itertools
import math
import warnings
from fractions import Fraction

import numpy as np
import torch

from tensord import TooLargeError
from tests.ops.dtype_rules import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    REAL,
    cast,
    double,
    floating,
    rounded,
    summed,
    wide,
)
from tests.ops.record import (
    COMPLEXES,
    MATRIX,
    SUMMED,
    VECTOR,
    WHOLES,
    Invalid,
    Record,
    Tolerance,
    WrongDType,
    fails,
    refuses,
)
from tests.ops.records.reductions import BAD_AXES, EVERY_AXIS
from tests.ops.samples import call, extremes
from tests.support.arrays import ALL, BFLOAT16, FLOATING, WHOLE

_INTERPOLATED = Tolerance(4, normwise=True)


def exact_quantile(values, q):
    """Interpolate with fractions. An infinite neighbour decides the result, and two opposite ones give NaN."""
    if not values or any(value != value for value in values):
        return math.nan
    ordered, position = sorted(values), (len(values) - 1) * q
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    if math.isinf(low) or math.isinf(high):
        return low + high
    return float(Fraction(low) + (Fraction(high) - Fraction(low)) * Fraction(position % 1))


def _quantile(x, q=0.5, axis=None, keepdims=False):
    axes = tuple(range(x.ndim)) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    moved = np.moveaxis(wide(x), axes, range(x.ndim - len(axes), x.ndim))
    kept = moved.shape[: x.ndim - len(axes)]
    lines = [np.ravel(moved[at]).tolist() for at in np.ndindex(kept)]
    result = np.array([[exact_quantile(line, each) for line in lines] for each in np.ravel(q).tolist()], float)
    return rounded(result.reshape(np.shape(q) + np.ones(x.shape).sum(axes, keepdims=keepdims).shape), floating(x.dtype))


def _median_samples(draw, dtype):
    yield call(draw.spiked((8, 6), dtype), axis=1)
    for position, (shape, axis) in enumerate(EVERY_AXIS):
        yield call(draw(shape, dtype), axis=axis, keepdims=position % 2 == 1)
    yield from (call(draw.edgy((40, length), dtype), axis=-1) for length in (2, 3))
    if dtype in FLOATING:
        yield call(draw.among(extremes(dtype)[:2], (9, 2)) * cast(3, dtype), axis=1)
    long = draw.dense((3, 9000), dtype, -100, 100)
    if dtype in FLOATING:
        long[1, 77], long[2, :5] = np.nan, np.inf
    yield call(long, axis=1)


def _quantile_samples(draw, dtype):
    choices = [0.3, np.array([0.9, 0, 0.5, 1]), 1, np.array([[0.25], [0.75]], FLOAT32), 0.0, np.array(0.6), np.ones(0)]
    for position, sample in enumerate(_median_samples(draw, dtype)):
        yield call(*sample.args, choices[position % len(choices)], **sample.kwargs)
    yield from (call(draw.dense((9000,), dtype, -100, 100), np.linspace(0, 1, count)) for count in (7, 41))


def numpy_histogram(a, bins=10, range=None, density=False, weights=None):
    """NumPy chooses the edges, and the elements are counted in double precision."""
    a = cast(a, {BOOL: INT64, BFLOAT16: FLOAT32}.get(a.dtype, a.dtype))
    edges = bins if np.ndim(bins) else np.histogram_bin_edges(a, bins, range)
    terms = np.ones(a.shape, INT64) if weights is None else weights
    x, bounds = wide(a), wide(edges)
    inside = [(low <= x) & (x < high) for low, high in itertools.pairwise(bounds)]
    if inside:
        inside[-1] |= x == bounds[-1]
    hist = cast([wide(terms)[chosen].sum() for chosen in inside], summed(terms.dtype))
    return double(hist) / np.diff(double(edges)) / double(hist).sum() if density else hist, edges


def eighths(draw, size, dtype):
    """Weights whose sums are exact in any order."""
    return cast(draw((size,), INT64, 0, 20) / 8, dtype)


def _histogram_samples(draw, dtype):
    yield call(draw((5, 8), dtype), 4)
    yield call(draw.edgy((40,), dtype), 6, (-3, 3))
    yield call(draw.edgy((40,), dtype), np.array([-np.inf, -1, 0, 0, 1.5, 20]))
    yield call(draw((3, 4), dtype), np.array([0, 1, 3]), weights=draw((3, 4), draw.pick(ALL)))
    yield call(draw((30,), dtype), 3, density=True, weights=draw.dense((30,), FLOAT64, 1, 2))
    yield from (call(draw(shape, dtype), 2) for shape in [(), (0,), (2, 0)])
    yield from (call(np.ones(4, dtype)), call(draw((4,), dtype), 2, (1, 1)), call(draw((4,), dtype), np.ones(1)))
    yield call(draw.dense((9000,), dtype), 8)
    yield call(draw.edgy((9000,), dtype), np.array([-3, 0, 1, 2, 20]), weights=eighths(draw, 9000, draw.pick(REAL)))


def _bincount_samples(draw, dtype):
    yield call(draw((20,), dtype, 0, 9))
    yield from (call(draw((size,), dtype, 0, 9), minlength=least) for size in (0, 7) for least in (0, 12))
    for size in (20, 9000):
        yield call(draw((size,), dtype, 0, 127), eighths(draw, size, draw.pick(REAL)))
    yield call(draw.dense((9000,), dtype, 0, 255 if dtype.kind == "u" else 127), minlength=200)


def _bincount(x, weights=None, minlength=0):
    return np.bincount(cast(x, INT64), None if weights is None else double(weights), minlength)


def _corrcoef_samples(draw, dtype):
    yield call(draw.dense((3, 12), dtype))
    yield call(draw.dense((12, 3), dtype), draw.dense((12,), draw.partner(dtype)), rowvar=False)
    yield call(draw.dense((9,), dtype), draw.dense((2, 9), dtype))
    yield from (call(draw.dense(shape, dtype)) for shape in [(9,), (1, 9), (2, 1), (2, 0), (0, 3), ()])
    yield call(draw.spiked((7, 6), dtype))
    yield call(draw.dense((2, 9), dtype, 100, 120), dtype=np.dtype("complex64" if dtype.kind == "c" else "float32"))


def _cov_samples(draw, dtype):
    yield from _corrcoef_samples(draw, dtype)
    counts, importance = draw((9,), INT64, 1, 4), draw((9,), FLOAT32, 0.5, 2)
    for options in (
        {"bias": True},
        {"bias": True, "ddof": 3},
        {"fweights": counts},
        {"aweights": importance},
        {"fweights": counts, "aweights": importance, "ddof": 2},
    ):
        yield call(draw.dense((3, 9), dtype), **options)


def _in_double_precision(function):
    def reference(x, y=None, dtype=None, **options):
        with warnings.catch_warnings(action="ignore"):  # of too few observations
            result = function(double(x), None if y is None else double(y), **options)
        return cast(result, dtype or np.result_type(result, double(x)))

    return reference


_NO_ORDER = refuses(WrongDType, "has no order", COMPLEXES)
_BAD_VARIABLES = [
    refuses(Invalid, "it takes vectors and matrices", np.ones((2, 2, 2))),
    refuses(Invalid, "y has 2 observations of each variable, but must have 3", MATRIX, MATRIX.T),
    refuses(WrongDType, "cannot hold the result", MATRIX, dtype="int64"),
    refuses(WrongDType, "imaginary", COMPLEXES, dtype="float64"),
]

RECORDS = {
    "median": Record(REAL, _median_samples, _quantile, _INTERPOLATED, [*BAD_AXES, _NO_ORDER]).with_gradient(
        lambda x, axis=None: torch.quantile(x, 0.5, axis), lambda draw: [call(draw(3, 4), axis=1), call(draw(5))]
    ),
    "quantile": Record(
        REAL,
        _quantile_samples,
        _quantile,
        _INTERPOLATED,
        [
            refuses(WrongDType, "has no order", COMPLEXES, 0.5),
            *[refuses(Invalid, f"q is {q}; use 0 to 1", VECTOR, q) for q in (-0.1, 50, math.nan)],
            *[fails(Invalid, f"q holds {q}; use 0 to 1", VECTOR, np.array([0.5, q])) for q in (-0.1, 50.0, math.nan)],
        ],
    ).with_gradient(
        lambda x, q, axis=None: torch.quantile(x, q, axis),
        lambda draw: [call(draw(3, 4), 0.3, axis=0), call(draw(5), draw(2, low=0.3, high=0.45))],
    ),
    "histogram": Record(
        REAL,
        _histogram_samples,
        numpy_histogram,
        SUMMED,
        [
            _NO_ORDER,
            refuses(Invalid, "bins is 0; use 1 or more", VECTOR, 0),
            refuses(Invalid, "but should be a tensor or an integer", VECTOR, "auto"),
            refuses(TooLargeError, "at most 2^28 bins", VECTOR, 10**12),
            refuses(Invalid, "must be an integer or a vector of edges", VECTOR, MATRIX),
            refuses(Invalid, "bins is empty", VECTOR, VECTOR[:0]),
            refuses(Invalid, "weights has shape (3,), but must have shape (2, 3)", MATRIX, weights=VECTOR),
            *[refuses(Invalid, "use two finite numbers", VECTOR, 3, ends) for ends in [(1, 0), (0, math.inf), (1,)]],
            *[fails(Invalid, "ascending order", VECTOR, np.array(edges)) for edges in ([0, 2, 1], [0, math.nan])],
            *[fails(Invalid, "give a finite range", np.array([0, value])) for value in (math.inf, math.nan)],
            fails(Invalid, "float32 cannot hold the edges of 10 equal bins", np.array([1e9, 1e9 + 64], FLOAT32)),
            fails(Invalid, "float64 cannot hold the edges", np.array([-1.7e308, 1.7e308])),
        ],
    ),
    "bincount": Record(
        WHOLE,
        _bincount_samples,
        _bincount,
        SUMMED,
        [
            refuses(WrongDType, "x must be integers", VECTOR),
            refuses(Invalid, "must be a vector", WHOLES[None]),
            refuses(Invalid, "weights has shape (2,)", WHOLES, VECTOR[:2]),
            refuses(WrongDType, "imaginary", WHOLES, COMPLEXES),
            refuses(Invalid, "minlength is -1; use 0 or more", WHOLES, minlength=-1),
            refuses(TooLargeError, "at most 2^28 bins", WHOLES, minlength=10**12),
            fails(Invalid, "x holds -1; use 0 or more", WHOLES - 1),
            fails(TooLargeError, "at most 2^28 bins", WHOLES * 10**12),
        ],
    ).with_gradient(
        lambda x, weights: torch.zeros(4, dtype=weights.dtype).index_add(0, x, weights),
        lambda draw: [call(np.array([3, 0, 3, 1]), draw(4))],
    ),
    "cov": Record(
        ALL,
        _cov_samples,
        _in_double_precision(np.cov),
        SUMMED,
        [
            *_BAD_VARIABLES,
            refuses(Invalid, "fweights has shape (2,), but must have shape (3,)", MATRIX, fweights=WHOLES[:2]),
            fails(Invalid, "fweights holds -1; use 0 or more", MATRIX, fweights=WHOLES - 1),
            fails(Invalid, "aweights holds -1.0; use 0 or more", MATRIX, aweights=-VECTOR),
        ],
    ).with_gradient(torch.cov, lambda draw: [call(draw(3, 5)), call(draw(2, 5), aweights=draw(5, low=0.5, high=2))]),
    "corrcoef": Record(ALL, _corrcoef_samples, _in_double_precision(np.corrcoef), SUMMED, _BAD_VARIABLES).with_gradient(
        torch.corrcoef, lambda draw: [call(draw(3, 5))]
    ),
}
