"""Reductions. The reference computes in double precision."""

import numpy as np

from tests.ops.dtype_rules import (
    FLOAT32,
    HALVES,
    INEXACT,
    NUMERIC,
    REAL,
    cast,
    double,
    floating,
    real_of,
    rounded,
    summed,
    wide,
)
from tests.ops.record import (
    COMPLEXES,
    EQUAL,
    MATRIX,
    SCALAR,
    SUMMED,
    VECTOR,
    Invalid,
    OutOfRange,
    Record,
    WrongDType,
    bad_axis,
    refuses,
)
from tests.ops.samples import LARGE, call
from tests.support.arrays import ALL, COMPLEX, WHOLE

# Pairs of a shape and an axis.
ONE_AXIS = [((3, 4), None), ((3, 4), 0), ((2, 3, 4), -2), ((7,), -1), ((), None), ((0, 3), 1), ((3, 1), 1)]
MANY_AXES = [((2, 3, 4), (0, -1)), ((2, 3), (1, 0)), ((2, 3), ())]
NO_ELEMENTS = [((0, 3), 0), ((2, 0), None)]
EVERY_AXIS = ONE_AXIS + MANY_AXES + NO_ELEMENTS

BAD_AXES = [*bad_axis(MATRIX), refuses(OutOfRange, "it has no axes", SCALAR, axis=0)]
_UNORDERED = [
    refuses(WrongDType, "has no order", COMPLEXES),
    refuses(Invalid, "has no elements to reduce", MATRIX[:0], axis=0),
    refuses(Invalid, "has no elements to reduce", VECTOR[:0]),
]
BAD_DTYPES = [
    refuses(WrongDType, "bool has no arithmetic", VECTOR, dtype="bool"),
    refuses(WrongDType, "would drop the imaginary parts", COMPLEXES, dtype="float64"),
]


def reduction(reference, dtypes, compare, axes=EVERY_AXIS, more=None, refusals=()):
    def samples(draw, dtype):
        yield call(draw.spiked((8, 5), dtype), axis=1)
        for position, (shape, axis) in enumerate(axes):
            yield call(draw(shape, dtype), axis=axis, keepdims=position % 2 == 1)
        yield call(draw((2, 3), dtype), keepdims=True)
        yield from more(draw, dtype) if more else ()

    twice = [refuses(Invalid, "twice", MATRIX, axis=(0, -2))] if MANY_AXES[0] in axes else []
    return Record(dtypes, samples, reference, compare, [*BAD_AXES, *twice, *refusals])


def _large(x):
    return [call(x, axis=axis) for axis in (None, 0, 1)]


def _long(draw, dtype):
    """Half precision would lose these, if it were summed as it is."""
    if dtype in HALVES or dtype == FLOAT32:
        yield call(draw.dense((3000, 2), dtype if dtype in HALVES else HALVES[0], 0, 2), axis=0)
    if dtype == FLOAT32:
        yield from _large(draw.dense(LARGE, dtype, 0, 2))


def _typed(draw, dtype):
    for _ in range(3):
        yield call(draw((3, 4), dtype, 0, 3), axis=-1, dtype=draw.pick(COMPLEX if dtype in COMPLEX else NUMERIC))
    yield call(draw.edgy((4, 5), dtype if dtype in WHOLE else WHOLE[1]), axis=0)


def _sum_samples(draw, dtype):
    yield from (*_typed(draw, dtype), *_long(draw, dtype))


def _prod_samples(draw, dtype):
    yield from _typed(draw, dtype)
    if dtype == FLOAT32:
        yield from _large(draw.among(np.array([-1, 1], dtype), LARGE))


def _accumulating(function):
    def reference(x, dtype=None, **options):
        dtype = dtype or summed(x.dtype)
        terms = wide(cast(x, dtype))
        return rounded(function(terms, dtype=terms.dtype, **options), dtype)

    return reference


def _tied(draw, dtype):
    yield from (call(draw.edgy((6, 9), dtype), axis=axis) for axis in (None, 0, 1))
    yield call(np.zeros((2, 3), dtype), axis=0)
    if dtype == FLOAT32:
        yield from _large(draw.dense(LARGE, np.dtype("int16"), -3000, 3000))
        yield call(draw.spiked(LARGE, dtype))


def _sparse(draw, dtype):
    yield call(draw.edgy((30, 1), dtype), axis=1)
    for odds in (0.2, 0.8):
        yield call(np.where(draw.rng.random((9, 3)) < odds, draw.edgy((9, 3), dtype), np.zeros((), dtype)), axis=1)
    if dtype == FLOAT32:
        rare = draw.rng.random(LARGE) < 0.001
        yield from (call(rare, axis=0), call(~rare, axis=0))


def _extreme(function):
    return reduction(
        lambda x, **options: cast(function(wide(x), **options), x.dtype),
        *(REAL, EQUAL, ONE_AXIS + MANY_AXES, _tied, _UNORDERED),
    )


def _position(function):
    return reduction(lambda x, **options: function(wide(x), **options), REAL, EQUAL, ONE_AXIS, _tied, _UNORDERED)


def _truths(function):
    return reduction(lambda x, **options: function(wide(x) != 0, **options), ALL, EQUAL, more=_sparse)


def _mean(x, **options):
    return rounded(double(x).sum(**options) / np.ones(x.shape).sum(**options), floating(x.dtype))


def _corrected(draw, dtype):
    yield from (call(draw((3, 4), dtype), axis=1, correction=correction) for correction in (1, 0.5, 4, 5))
    yield call(draw((3, 9), dtype, 100, 120), axis=1)
    if dtype in INEXACT:
        yield call(draw.dense((3000,), dtype, 0, 20))


def _spread(finish):
    def reference(x, axis=None, keepdims=False, correction=0):
        ones = np.ones(x.shape)
        deviations = double(x) - double(x).sum(axis, keepdims=True) / ones.sum(axis, keepdims=True)
        freedom = ones.sum(axis, keepdims=keepdims) - correction
        variance = (np.abs(deviations) ** 2).sum(axis, keepdims=keepdims) / np.where(freedom > 0, freedom, np.nan)
        return rounded(finish(variance), real_of(floating(x.dtype)))

    return reduction(reference, ALL, SUMMED, more=_corrected)


RECORDS = {
    "sum": reduction(_accumulating(np.sum), ALL, SUMMED, more=_sum_samples, refusals=BAD_DTYPES),
    "prod": reduction(_accumulating(np.prod), ALL, SUMMED, more=_prod_samples, refusals=BAD_DTYPES),
    "max": _extreme(np.max),
    "min": _extreme(np.min),
    "argmax": _position(np.argmax),
    "argmin": _position(np.argmin),
    "any": _truths(np.any),
    "all": _truths(np.all),
    "count_nonzero": _truths(np.sum),
    "mean": reduction(_mean, ALL, SUMMED, more=_long),
    "var": _spread(np.positive),
    "std": _spread(np.sqrt),
}
