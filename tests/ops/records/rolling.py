"""Moving windows. tests/ops/test_series.py also holds them to pandas."""

import numpy as np

from tensord.spec.ops.rolling import window_reduce
from tests.ops.dtype_rules import REAL
from tests.ops.record import (
    COMPLEXES,
    EXACT,
    FLAGS,
    MATRIX,
    SCALAR,
    SUMMED,
    VECTOR,
    Invalid,
    OutOfRange,
    Record,
    WrongDType,
    refuses,
)
from tests.ops.samples import call
from tests.support import series


def grouped_samples(draw, dtype, *settings, **options):
    """Yield the calls that every op along a dim with `reset` and `by` takes."""
    yield call(draw.spiked((9, 2), dtype), *settings, 0, **options)
    for shape, dim in [((7,), 0), ((2, 5, 3), -2), ((0, 3), 0), ((0, 3), 1), ((1,), 0)]:
        yield call(draw(shape, dtype), *settings, dim, **options)
    resets, keys = draw.rng.random((8, 1)) < 0.3, draw.rng.integers(-1, 2, 8)
    yield call(draw((8, 2), dtype), *settings, 0, reset=resets, **options)
    yield call(draw((2, 8), dtype), *settings, dim=1, by=keys, **options)


def grouped_refusals(*settings, **options):
    return [
        refuses(OutOfRange, "dim 2 is out of range", MATRIX, *settings, 2, **options),
        refuses(Invalid, "a 0-d tensor has no dim", SCALAR, *settings, 0, **options),
        refuses(WrongDType, "reset is float64, but must be bool", VECTOR, *settings, 0, reset=VECTOR, **options),
        refuses(Invalid, "does not broadcast to (2, 3)", MATRIX, *settings, 0, reset=FLAGS[:2], **options),
        refuses(Invalid, "a key for each position in dim 0 of (2, 3)", MATRIX, *settings, 0, by=VECTOR, **options),
        refuses(WrongDType, "keys must be integers", VECTOR, *settings, 0, by=COMPLEXES, **options),
    ]


def _rolling(statistic):
    def samples(draw, dtype):
        yield from grouped_samples(draw, dtype, 3)
        yield call(draw((6,), dtype), 100, 0, min_periods=2)
        yield call(draw((6,), dtype), 2, 0, min_periods=0, **({"correction": 0} if statistic in ("var", "std") else {}))
        if statistic in ("min", "max"):
            yield call(draw.edgy((12, 4), dtype), 4, 0, min_periods=1)

    def reference(x, window, dim, **options):
        results = series.rolling(statistic, x, window, dim, **options)
        needs_two = statistic in ("var", "std") and options.get("correction", 1) >= 1
        has_mask = needs_two or options.get("min_periods", window) > 1
        return results if has_mask else [result.data for result in results]

    refusals = [
        *grouped_refusals(2),
        refuses(Invalid, "window is 0, but must be from 1", VECTOR, 0, 0),
        refuses(Invalid, "min_periods is 3, but must be from 0 to the window, 2", VECTOR, 2, 0, min_periods=3),
        refuses(WrongDType, "must be real", COMPLEXES, 2, 0),
    ]
    return Record(REAL, samples, reference, EXACT if statistic in ("min", "max") else SUMMED, refusals)


def _window_reduce_samples(draw, dtype):
    mask = np.arange(7)[:, None] % 3 == 1  # Every window has a value, since the results of others are unspecified.
    yield from (call(draw((7, 2), dtype), statistic, 3, 0, mask=mask) for statistic in ("max", "sum", "mean"))


def _window_reduce(x, statistic, window, dim, mask):
    x = np.ma.array(x, mask=np.broadcast_to(mask, x.shape))
    values, *indices = series.rolling(statistic, x, window, dim, min_periods=1)
    return values.data, values.mask, *[index.data for index in indices]


RECORDS = {
    **{f"rolling_{statistic}": _rolling(statistic) for statistic in ("min", "max", "sum", "mean", "var", "std")},
    "window_reduce": Record(REAL, _window_reduce_samples, _window_reduce, SUMMED, function=window_reduce),
}
