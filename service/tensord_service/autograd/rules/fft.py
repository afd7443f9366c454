"""Rules for the Fourier transforms. A transform's matrix is symmetric, so it is its own transpose."""

from tensord.spec import dtypes
from tensord.spec.ops import creation, elementwise, fft, views
from tensord.spec.ops.fft import Norm
from tensord.spec.sizes import size_min
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules.common import Like, Part, Rules


def _uncut(whole: Tensor, like: Like, axis: int) -> Part:
    """The transpose of cutting or padding the operand to the transform's length."""
    common = views.axis_key(axis % whole.ndim, slice(size_min(whole.shape[axis], like.shape[axis])))
    return Part(common, (whole if like.dtype in dtypes.COMPLEXES else whole.real)[common])


def _rfft(g: Tensor, like: Like, n: int | None, axis: int, norm: Norm) -> Part:
    return _uncut(fft.fft(g, n=like.shape[axis] if n is None else n, axis=axis, norm=norm), like, axis)


def _irfft(g: Tensor, like: Like, axis: int, norm: Norm) -> Part:
    """Each frequency stands for its negative too, but for 0 and the one that is its own negative."""
    n, dim = g.shape[axis], axis % g.ndim
    half = fft.ihfft(g, axis=axis, norm=norm)
    steps = creation.arange(half.shape[dim], device=g.device).reshape(-1, *[1] * (g.ndim - 1 - dim))
    return _uncut(elementwise.where(2 * steps % n == 0, half, 2 * half), like, axis)


RULES: Rules = {
    "fft.fft": {"x": lambda g, like, axis, norm: _uncut(fft.fft(g, axis=axis, norm=norm), like, axis)},
    "fft.ifft": {"x": lambda g, like, axis, norm: _uncut(fft.ifft(g, axis=axis, norm=norm), like, axis)},
    "fft.rfft": {"x": _rfft},
    "fft.irfft": {"x": _irfft},
}
