"""Recurrences. tests/ops/test_series.py also holds them to pandas."""

import numpy as np
import torch

from tensord.spec.ops.recurrences import ewm_reduce, linear_recurrence
from tests.ops.dtype_rules import FLOAT64, INEXACT, REAL, rounded
from tests.ops.record import (
    COMPLEXES,
    EXACT,
    FLAGS,
    MATRIX,
    SCALAR,
    SUMMED,
    VECTOR,
    WHOLES,
    Invalid,
    Record,
    WrongDType,
    refuses,
)
from tests.ops.records.rolling import grouped_refusals, grouped_samples
from tests.ops.samples import call
from tests.support import series
from tests.support.arrays import ALL, WHOLE


def _ewm(statistic):
    def samples(draw, dtype):
        yield from grouped_samples(draw, dtype, alpha=0.3)
        yield call(draw((6,), dtype), 0, span=4, adjust=False)
        yield call(draw((6,), dtype), 0, half_life=2.5)
        yield call(draw.spiked((6,), dtype), 0, alpha=1)

    def reference(x, dim, **options):
        result = series.ewm(statistic, x, dim, **options)
        return result.data if statistic == "mean" else result

    refusals = [
        *grouped_refusals(alpha=0.5),
        refuses(Invalid, "give exactly one of alpha, span and half_life", VECTOR, 0),
        refuses(Invalid, "give exactly one of alpha, span and half_life", VECTOR, 0, alpha=0.5, span=3),
        *[refuses(Invalid, "must be above 0 and at most 1", VECTOR, 0, alpha=alpha) for alpha in (0, 1.5, np.nan)],
        refuses(Invalid, "span is 0.5, but must be finite and at least 1", VECTOR, 0, span=0.5),
        refuses(Invalid, "half_life is 0, but must be finite and above 0", VECTOR, 0, half_life=0),
        refuses(WrongDType, "must be real", COMPLEXES, 0, alpha=0.5),
    ]
    return Record(REAL, samples, reference, SUMMED, refusals)


def _ewm_reduce_samples(draw, dtype):
    for statistic in ("mean", "std"):
        yield call(draw((7, 2), dtype), statistic, 0.25, 0, mask=draw.rng.random((7, 1)) < 0.4)


def _ewm_reduce(x, statistic, alpha, dim, mask):
    result = series.ewm(statistic, np.ma.array(x, mask=np.broadcast_to(mask, x.shape)), dim, alpha=alpha)
    return result.data, result.mask


def _recurrence_samples(draw, dtype):
    yield call(draw((6, 3), dtype, -1, 1), draw((6, 3), dtype), 0)
    for position, (shape, dim) in enumerate([((7,), 0), ((2, 5, 3), -2), ((0, 3), 0), ((0, 3), 1), ((1,), 0)]):
        yield call(draw(shape, dtype, -1, 1), draw(shape, dtype), dim, reverse=position % 2 == 1)
    for reverse in (False, True):
        resets = draw.rng.random((8, 1)) < 0.3
        yield call(draw((8, 2), dtype, -1, 1), draw((8, 2), dtype), 0, reverse=reverse, reset=resets)


def _linear_scan_samples(draw, dtype):
    yield from _recurrence_samples(draw, dtype)
    yield call(draw((3,), dtype, -1, 1), draw((4, 1), dtype), 0)
    yield call(1, draw((5,), dtype), 0)
    yield call(draw((5,), dtype, -1, 1), 1, 0)


def _linear_scan(a, b, dim, **options):
    dtype = (b if isinstance(b, np.ndarray) else a).dtype
    return rounded(series.linear_scan(a, b, dim, **options).data, FLOAT64 if dtype in WHOLE else dtype)


def _linear_scan_in_torch(a, b, dim, reverse=False, reset=None):
    a, b = (x.movedim(dim, 0) for x in torch.broadcast_tensors(a, b))
    rows, h = {}, None
    for t in range(len(b))[:: -1 if reverse else 1]:
        rows[t] = h = b[t] if h is None or (reset is not None and reset[t]) else a[t] * h + b[t]
    return torch.stack([rows[t] for t in range(len(b))], dim)


def _gradient_samples(draw):
    resets = np.array([False, False, True, False, True])
    return [
        call(draw(3, 4), draw(3, 4), -1),
        *[call(draw(5), draw(5), 0, reverse=reverse, reset=resets) for reverse in (False, True)],
    ]


def _forward_fill_samples(draw, dtype):
    for sample in grouped_samples(draw, dtype):
        x = sample.args[0]
        masked = np.ma.array(np.array(x), mask=draw.rng.random(x.shape) < 0.5, shrink=False, fill_value=dtype.type(0))
        yield call(masked, *sample.args[1:], **sample.kwargs, limit=draw.pick([None, 1, 2]))
    yield call(draw.spiked((5,), dtype), 0)


def _forward_fill(x, dim, **options):
    result = series.forward_fill(x, dim, **options)
    return result if np.ma.isMaskedArray(x) else result.data


_SHAPE_REFUSALS = [
    refuses(Invalid, "a 0-d tensor has no dim", SCALAR, SCALAR, 0),
    refuses(WrongDType, "reset is float64", VECTOR, VECTOR, 0, reset=VECTOR),
]

RECORDS = {
    **{f"ewm_{statistic}": _ewm(statistic) for statistic in ("mean", "var", "std")},
    "ewm_reduce": Record(REAL, _ewm_reduce_samples, _ewm_reduce, SUMMED, function=ewm_reduce),
    "forward_fill": Record(
        ALL,
        _forward_fill_samples,
        _forward_fill,
        EXACT,
        [*grouped_refusals(), refuses(Invalid, "limit is 0, but must be at least 1", VECTOR, 0, limit=0)],
    ),
    "linear_scan": Record(
        ALL,
        _linear_scan_samples,
        _linear_scan,
        SUMMED,
        [
            *_SHAPE_REFUSALS,
            refuses(Invalid, "one must be a tensor", False, 0.5, 0, reset=FLAGS),
            refuses(Invalid, "do not broadcast", VECTOR[:2], VECTOR, 0),
            refuses(Invalid, "this scan needs float64 of shape (3, 3)", MATRIX, MATRIX, 0, carry=VECTOR),
        ],
    ).with_gradient(_linear_scan_in_torch, lambda draw: [call(draw(3), draw(4, 1), 0)]),
    "linear_recurrence": Record(
        INEXACT,
        _recurrence_samples,
        _linear_scan,
        SUMMED,
        [
            *_SHAPE_REFUSALS,
            refuses(Invalid, "a has shape (3,), but b has (2, 3)", VECTOR, MATRIX, 0),
            refuses(WrongDType, "need one floating or complex dtype", WHOLES, WHOLES, 0),
        ],
        linear_recurrence,
    ).with_gradient(_linear_scan_in_torch, _gradient_samples),
}
