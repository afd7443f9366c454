"""Derivative rules for the Fourier transforms. A transform's matrix is symmetric, so it is its own transpose."""

from tensord.spec import dtypes
from tensord.spec.ops import creation, elementwise, fft, views
from tensord.spec.ops.fft import Norm
from tensord.spec.sizes import size_min
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules.common import Rules, SliceGradient, TensorInfo


def _resized(g: Tensor, like: TensorInfo, axis: int) -> SliceGradient:
    """Undo the truncation or padding that brought the operand to the transform's length."""
    common = views.axis_key(axis % g.ndim, slice(size_min(g.shape[axis], like.shape[axis])))
    return SliceGradient(common, (g if like.dtype in dtypes.COMPLEXES else g.real)[common])


def _rfft(g: Tensor, like: TensorInfo, n: int | None, axis: int, norm: Norm) -> SliceGradient:
    return _resized(fft.fft(g, n=like.shape[axis] if n is None else n, axis=axis, norm=norm), like, axis)


def _irfft(g: Tensor, like: TensorInfo, axis: int, norm: Norm) -> SliceGradient:
    """Count each frequency twice, since it stands for its negative too, except for 0 and the Nyquist frequency."""
    n, dim = g.shape[axis], axis % g.ndim
    half = fft.ihfft(g, axis=axis, norm=norm)
    steps = creation.arange(half.shape[dim], device=g.device).reshape(-1, *[1] * (g.ndim - 1 - dim))
    return _resized(elementwise.where(2 * steps % n == 0, half, 2 * half), like, axis)


RULES: Rules = {
    "fft.fft": {"x": lambda g, like, axis, norm: _resized(fft.fft(g, axis=axis, norm=norm), like, axis)},
    "fft.ifft": {"x": lambda g, like, axis, norm: _resized(fft.ifft(g, axis=axis, norm=norm), like, axis)},
    "fft.rfft": {"x": _rfft},
    "fft.irfft": {"x": _irfft},
}
