"""Activations and normalizations, against PyTorch in double precision."""

import math

import numpy as np
import torch
from torch.nn import functional

from tests.ops.dtype_rules import REAL, double, floating, rounded
from tests.ops.record import (
    COMPLEXES,
    EQUAL,
    MATRIX,
    SUMMED,
    VECTOR,
    Invalid,
    Record,
    WrongDType,
    refuses,
)
from tests.ops.records.elementwise import transcendental, unary
from tests.ops.records.reductions import BAD_AXES, EVERY_AXIS, reduction
from tests.ops.samples import SHAPES, call
from tests.support.arrays import FLOATING, to_torch

_NOT_REAL = refuses(WrongDType, "it takes real numbers", COMPLEXES)


def _torch(function):
    return lambda x: function(to_torch(x)).numpy()


def _by_line(function, x, axis):
    """Apply a function of a matrix's rows to the elements that `axis` gathers."""
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis).astype(int).tolist()
    last = range(x.ndim - len(axes), x.ndim)
    moved = np.moveaxis(double(x), axes, last)
    if x.size:
        moved = function(to_torch(moved.reshape(-1, math.prod(moved.shape[last.start :])))).numpy().reshape(moved.shape)
    return np.moveaxis(moved, last, axes)


def _masked(draw, dtype):
    """Scores whose exponentials overflow, and some or all of a line masked out."""
    yield call(draw((3, 5), dtype, 100, 120), axis=-1)
    if dtype in FLOATING:
        yield call(np.where(np.tri(4, k=-1, dtype=bool), draw((4, 4), dtype), np.array(-np.inf, dtype)), axis=-1)


def _softmax(function):
    def samples(draw, dtype):
        yield call(draw.spiked((8, 5), dtype))
        yield from (call(draw(shape, dtype), axis) for shape, axis in EVERY_AXIS)
        yield from _masked(draw, dtype)

    def reference(x, axis=-1):
        return rounded(_by_line(lambda rows: function(rows, -1), x, axis), floating(x.dtype))

    return Record(REAL, samples, reference, SUMMED, [*BAD_AXES, _NOT_REAL])


def _logsumexp(x, axis=None, keepdims=False):
    """The sum as it is written, which double precision can hold."""
    return rounded(np.log(np.exp(double(x)).sum(axis, keepdims=keepdims)), floating(x.dtype))


def _gelu_samples(draw, dtype):
    for shape in [(30,), *SHAPES]:
        yield from (call(draw(shape, dtype)), call(draw(shape, dtype), approximate="tanh"))
    if dtype in FLOATING:
        yield from (call(np.array([np.nan, 20, -20, -0.0], dtype), approximate=way) for way in ("none", "tanh"))


def _gelu(x, **options):
    return rounded(functional.gelu(to_torch(double(x)), **options).numpy(), floating(x.dtype))


def _layer_norm_samples(draw, dtype):
    yield call(draw.dense((3, 8), dtype), draw((8,), dtype), draw((8,), dtype))
    yield call(draw.spiked((8, 5), dtype))
    yield from (call(draw(shape, dtype), axis=axis, eps=0.1) for shape, axis in EVERY_AXIS)
    yield call(draw.dense((2, 3, 4), dtype), draw((3, 4), draw.partner(dtype, REAL)), axis=(-2, -1))
    yield call(draw.dense((2, 8), dtype), bias=draw((8,), draw.partner(dtype, REAL)))
    yield call(np.ones((2, 4), dtype))


def _layer_norm(x, weight=1, bias=0, axis=-1, eps=1e-5):
    normal = _by_line(lambda rows: functional.layer_norm(rows, rows.shape[1:], eps=eps), x, axis)
    return rounded(normal * double(weight) + double(bias), floating(x.dtype))


RECORDS = {
    "rsqrt": transcendental(_torch(torch.rsqrt), domain=(0.1, 9)),
    "sigmoid": transcendental(_torch(torch.sigmoid), REAL),
    "relu": unary(lambda x: np.where(x < 0, np.zeros_like(x), x), REAL, EQUAL),
    "gelu": Record(
        REAL,
        _gelu_samples,
        _gelu,
        SUMMED,
        [_NOT_REAL, refuses(Invalid, "should be 'none' or 'tanh'", VECTOR, approximate="fast")],
    ),
    "softmax": _softmax(torch.softmax),
    "log_softmax": _softmax(torch.log_softmax),
    "logsumexp": reduction(_logsumexp, REAL, SUMMED, more=_masked, refusals=[_NOT_REAL]),
    "layer_norm": Record(
        REAL,
        _layer_norm_samples,
        _layer_norm,
        SUMMED,
        [
            *BAD_AXES,
            _NOT_REAL,
            refuses(Invalid, "eps is -1", VECTOR, eps=-1),
            refuses(Invalid, "weight has shape (2, 3), which does not broadcast to (3,)", VECTOR, MATRIX),
            refuses(Invalid, "bias has shape (2,)", MATRIX, bias=VECTOR[:2]),
            refuses(WrongDType, "imaginary", VECTOR, COMPLEXES),
        ],
    ),
}
