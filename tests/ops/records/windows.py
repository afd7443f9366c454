"""Convolution and pooling, against PyTorch in double precision."""

import itertools

import numpy as np
from torch.nn import functional

from tests.ops.dtype_rules import REAL, cast, common, double, floating, rounded
from tests.ops.record import EQUAL, MATRIX, SUMMED, Invalid, Record, WrongDType, refuses
from tests.ops.samples import call
from tests.support.arrays import ALL, to_torch

_SIGNAL, _FILTER = np.ones((1, 2, 5)), np.ones((4, 2, 3))
CONVOLUTIONS = [
    ((2, 3, 6, 5), (4, 3, 3, 2), {"stride": (2, 1), "padding": 1}),
    ((1, 2, 9), (3, 2, 3), {"dilation": 2}),
    ((2, 4, 5, 5), (6, 2, 3, 3), {"groups": 2, "padding": (0, 2), "stride": 2}),
    ((1, 3, 4, 5), (3, 1, 2, 2), {"groups": 3, "dilation": (1, 3)}),
    ((1, 3, 5, 4), (2, 3, 1, 1), {"stride": 2}),
    ((1, 3, 2, 2), (2, 3, 1, 1), {"padding": 1}),
    ((1, 2, 3, 4, 3), (2, 2, 2, 1, 3), {"padding": (1, 0, 1)}),
    ((1, 1, 22, 20), (2, 1, 18, 17), {"stride": (2, 3), "padding": 1}),
    ((1, 1, 40, 3), (1, 1, 17, 2), {"dilation": 2}),
    ((0, 2, 4), (3, 2, 2), {}),
]
_POOLS = [
    ((2, 2, 7, 6), 3, {"stride": 2, "padding": 1}),
    ((1, 2, 9), 2, {}),
    ((1, 1, 5, 6), (2, 3), {"ceil_mode": True}),
    ((1, 1, 5, 5), 2, {"ceil_mode": True, "padding": 1}),  # the last window would start in the padding
    ((1, 1, 6, 4), 3, {"ceil_mode": True, "padding": 1, "stride": (2, 3)}),
    ((1, 1, 2), 3, {"ceil_mode": True, "stride": 2}),
    ((1, 2, 4, 3, 4), (2, 1, 3), {"stride": 1}),
    ((1, 1, 40, 3), (17, 2), {"stride": (5, 1), "padding": (3, 0)}),
    ((0, 2, 4), 2, {}),
]


def theirs(name, x, *args, **settings):
    return getattr(functional, f"{name}{x.ndim - 2}d")(x, *args, **settings)


def _convolution_samples(draw, dtype):
    for shape, filters, settings in CONVOLUTIONS:
        yield call(draw(shape, dtype), draw(filters, dtype), draw(filters[:1], dtype), **settings)
    yield call(draw((1, 2, 5), dtype), draw((2, 2, 3), draw.partner(dtype)))


def _convolution(*tensors, **settings):
    dtype = floating(common(*tensors))
    wide = [to_torch(cast(double(x), double(np.zeros(0, dtype)).dtype)) for x in tensors]
    return rounded(theirs("conv", *wide, **settings).numpy(), dtype)


def max_samples(draw, dtype):
    yield call(draw.spiked((1, 2, 6, 6), dtype), 3, stride=2, padding=1)
    yield from (call(draw(shape, dtype), window, **settings) for shape, window, settings in _POOLS)
    yield call(draw((1, 2, 9, 8), dtype), 3, dilation=(2, 3), stride=1, padding=1)
    yield call(draw.edgy((1, 3, 7), dtype), 2, padding=1)


def max_positions(x, window, **settings):
    """Integers are replaced by their ranks, since a double cannot hold every one."""
    ranks = double(x) if x.dtype == floating(x.dtype) else double(np.searchsorted(np.unique(x), x))
    return theirs("max_pool", to_torch(ranks), window, return_indices=True, **settings)[1].numpy()


def _max_pool(x, window, **settings):
    positions = max_positions(x, window, **settings)
    lines, positions_in_lines = (array.reshape(*array.shape[:2], np.prod(array.shape[2:])) for array in (x, positions))
    return np.take_along_axis(lines, positions_in_lines, -1).reshape(positions.shape)


def _avg_samples(draw, dtype):
    for (shape, window, settings), counts in itertools.product(_POOLS, (True, False)):
        yield call(draw(shape, dtype), window, count_include_pad=counts, **settings)


def _avg_pool(x, window, **settings):
    return rounded(theirs("avg_pool", to_torch(double(x)), window, **settings).numpy(), floating(x.dtype))


POOL_REFUSALS = [
    refuses(Invalid, "needs a batch, channels, and 1 to 8 more dims", MATRIX, 2),
    refuses(Invalid, "window is 0; use 1 to", _SIGNAL, 0),
    refuses(Invalid, "once or for each of 1 dims", _SIGNAL, (2, 2)),
    refuses(Invalid, "a window of (6,) does not fit the dims (5,)", _SIGNAL, 6),
    refuses(Invalid, "use at most half of the window", _SIGNAL, 3, padding=2),
    refuses(WrongDType, "it takes real numbers", _SIGNAL.astype(complex), 2),
]

RECORDS = {
    "convolution": Record(
        ALL,
        _convolution_samples,
        _convolution,
        SUMMED,
        [
            refuses(Invalid, "needs a batch, channels", MATRIX, MATRIX),
            refuses(Invalid, "needs the 3 dims of x", _SIGNAL, MATRIX),
            refuses(Invalid, "does not fit 2 channels in 2 groups", _SIGNAL, _FILTER, groups=2),
            refuses(Invalid, "groups is 0", _SIGNAL, _FILTER, groups=0),
            refuses(Invalid, "bias has shape (3,), but needs (4,)", _SIGNAL, _FILTER, np.ones(3)),
            refuses(Invalid, "stride is 0", _SIGNAL, _FILTER, stride=0),
            refuses(Invalid, "padding is -1", _SIGNAL, _FILTER, padding=-1),
            refuses(Invalid, "does not fit the dims (5,)", _SIGNAL, _FILTER, dilation=3),
        ],
    ),
    "max_pool": Record(REAL, max_samples, _max_pool, EQUAL, POOL_REFUSALS),
    "avg_pool": Record(REAL, _avg_samples, _avg_pool, SUMMED, POOL_REFUSALS),
}
