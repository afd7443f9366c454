"""The backward passes of convolution, the indices of max pooling, and im2col, against PyTorch and plain loops."""

import numpy as np
import torch

from tensord.spec.ops import window_steps
from tests.ops.dtype_rules import REAL, double, rounded
from tests.ops.record import EQUAL, MATRIX, SUMMED, Invalid, Record, refuses
from tests.ops.records.windows import CONVOLUTIONS, POOL_REFUSALS, max_positions, max_samples, theirs
from tests.ops.samples import call
from tests.support.arrays import ALL, FLOATING, to_torch

_SIGNAL, _FILTER, _GRAD = np.ones((1, 2, 5)), np.ones((4, 2, 3)), np.ones((1, 4, 3))
_CASES = [
    *CONVOLUTIONS,
    ((1, 2, 7, 8), (2, 2, 2, 3), {"stride": 3}),
    ((1, 1, 11), (2, 1, 3), {"stride": 2, "dilation": 3, "padding": 2}),
]


def _output_shape(shape, filters, settings):
    return theirs("conv", torch.zeros(shape), torch.zeros(filters), **settings).shape


def _gradient(grad, x, weight, position, settings):
    leaves = [to_torch(double(array)).requires_grad_() for array in (x, weight)]
    [result] = torch.autograd.grad(theirs("conv", *leaves, **settings), leaves[position], to_torch(double(grad)))
    return rounded(result.numpy(), grad.dtype)


def _input_samples(draw, dtype):
    for shape, filters, settings in _CASES:
        yield call(draw(_output_shape(shape, filters, settings), dtype), draw(filters, dtype), shape[2:], **settings)


def _backward_input(grad, weight, sizes, **settings):
    x = np.zeros((len(grad), weight.shape[1] * settings.get("groups", 1), *sizes))
    return _gradient(grad, x, weight, 0, settings)


def _weight_samples(draw, dtype):
    for shape, filters, settings in _CASES:
        yield call(draw(_output_shape(shape, filters, settings), dtype), draw(shape, dtype), filters[2:], **settings)


def _backward_weight(grad, x, window, **settings):
    weight = np.zeros((grad.shape[1], x.shape[1] // settings.get("groups", 1), *window))
    return _gradient(grad, x, weight, 1, settings)


def _windows():
    for shape, filters, settings in _CASES:
        yield shape, filters[2:], {name: value for name, value in settings.items() if name != "groups"}


def _im2col(x, window, stride=1, padding=0, dilation=1):
    dims = len(window)
    stride, padding, dilation = (np.broadcast_to(setting, dims) for setting in (stride, padding, dilation))
    padded = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)])
    spans = (np.array(window) - 1) * dilation + 1
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, x.ndim))
    views = views[(..., *[slice(None, None, step) for step in (*stride, *dilation)])]
    return np.moveaxis(views, range(-dims, 0), range(2, 2 + dims))


def _im2col_samples(draw, dtype):
    return (call(draw(shape, dtype), window, **settings) for shape, window, settings in _windows())


def _col2im_samples(draw, dtype):
    for shape, window, settings in _windows():
        yield call(draw(_im2col(np.zeros(shape), window, **settings).shape, dtype), shape[2:], **settings)


def _col2im(x, sizes, **settings):
    """Number the elements from 1, so that the padding goes to bin 0."""
    shape = (*x.shape[:2], *sizes)
    numbers = np.arange(1, np.prod(shape) + 1).reshape(shape)
    sources = _im2col(numbers, x.shape[2 : len(shape)], **settings)
    return rounded(np.bincount(sources.ravel(), double(x).ravel(), numbers.size + 1)[1:].reshape(shape), x.dtype)


RECORDS = {
    "im2col": Record(ALL, _im2col_samples, _im2col, EQUAL, POOL_REFUSALS[:4], window_steps.im2col),
    "col2im": Record(
        FLOATING,
        _col2im_samples,
        _col2im,
        SUMMED,
        [
            refuses(Invalid, "needs a batch, channels and 2 more dims", _SIGNAL, [5]),
            refuses(Invalid, "x has (5,) windows, but these settings give (4,)", _SIGNAL[None], [5]),
        ],
        window_steps.col2im,
    ),
    "convolution_backward_input": Record(
        FLOATING,
        _input_samples,
        _backward_input,
        SUMMED,
        [
            refuses(Invalid, "does not fit a grad of shape", _GRAD, MATRIX, [5]),
            refuses(Invalid, "4 channels do not fit 3 groups", _GRAD, _FILTER, [5], groups=3),
            refuses(Invalid, "grad has (3,) windows, but these settings give (4,)", _GRAD, _FILTER, [6]),
        ],
        window_steps.convolution_backward_input,
    ),
    "convolution_backward_weight": Record(
        FLOATING,
        _weight_samples,
        _backward_weight,
        SUMMED,
        [
            refuses(Invalid, "does not fit an x of shape", MATRIX, _SIGNAL, [3]),
            refuses(Invalid, "groups is 0", _GRAD, _SIGNAL, [3], groups=0),
            refuses(Invalid, "needs a batch, channels and 2 more dims", _GRAD, _SIGNAL, [3, 3]),
        ],
        window_steps.convolution_backward_weight,
    ),
    "max_pool_indices": Record(REAL, max_samples, max_positions, EQUAL, POOL_REFUSALS, window_steps.max_pool_indices),
}
