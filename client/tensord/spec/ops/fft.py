"""The standard's Fourier transforms. `n`, or `s`, cuts or zero-pads the signal. `norm` says which way divides by it."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, show
from tensord.spec.ops import creation, elementwise, joining
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite, primitive
from tensord.spec.sizes import Size, as_float, new_shape, require, statically_equal, with_size, wrap_axes, wrap_axis
from tensord.spec.tensor import Axes, Tensor, TensorType

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn", "rfft",
    "rfftfreq", "rfftn",
]  # fmt: skip

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
Sizes: TypeAlias = Sequence[Size] | None
Dims: TypeAlias = Sequence[int] | None

_OPPOSITE: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _points(n: Size) -> Size:
    require(n > 0, lambda: f"a transform needs at least one point, not {n}")
    return n


def _fft(x: Tensor, n: int | None, axis: int, norm: Norm) -> tuple[TensorType]:
    axis = wrap_axis(axis, x.ndim)
    shape = new_shape(with_size(x.shape, axis, _points(x.shape[axis] if n is None else n)))
    return (TensorType(shape, dtypes.complex_of(x.dtype)),)


def _rfft(x: Tensor, n: int | None, axis: int, norm: Norm) -> tuple[TensorType]:
    if x.dtype in dtypes.COMPLEXES:
        raise DTypeError(f"x is {NAMES[x.dtype]}, and this transform takes real numbers; use fft")
    [whole] = _fft(x, n, axis, norm)
    return (TensorType(with_size(whole.shape, axis % x.ndim, whole.shape[axis] // 2 + 1), whole.dtype),)


def _irfft(x: Tensor, n: int | None, axis: int, norm: Norm) -> tuple[TensorType]:
    [whole] = _fft(x, 2 * (x.shape[wrap_axis(axis, x.ndim)] - 1) if n is None else n, axis, norm)
    return (TensorType(whole.shape, dtypes.real_of(whole.dtype)),)


@primitive(_fft, Tag.FOURIER, x=VECTOR)
def fft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The discrete Fourier transform along `axis`."""


@primitive(_fft, Tag.FOURIER, x=VECTOR)
def ifft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""


@primitive(_rfft, Tag.FOURIER, x=VECTOR)
def rfft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform of a real signal: its `n // 2 + 1` frequencies that are not negative."""


@primitive(_irfft, Tag.FOURIER, x=VECTOR)
def irfft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`. `n` is the signal's length, even by default."""


@composite(x=VECTOR)
def hfft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real spectrum of a Hermitian signal, given its first half."""
    return irfft(elementwise.conj(x), n=n, axis=axis, norm=_OPPOSITE[norm])


@composite(x=VECTOR)
def ihfft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return elementwise.conj(rfft(x, n=n, axis=axis, norm=_OPPOSITE[norm]))


def _passes(x: Tensor, s: Sizes, axes: Dims) -> list[tuple[int | None, int]]:
    """The `n` and `axis` of each transform. Without `axes`, `s` is for the last dims; -1 in it is the whole dim."""
    dims = wrap_axes(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    if not dims or (s is not None and len(s) != len(dims)):
        raise InvalidArgumentError(f"s is {show(s)} and the axes are {dims}; they need one length, of 1 or more")
    return [
        (None if s is None else x.shape[dim] if statically_equal(s[i], -1) else s[i], dim) for i, dim in enumerate(dims)
    ]


def _along(transform: Callable[..., Tensor], x: Tensor, passes: list[tuple[int | None, int]], norm: Norm) -> Tensor:
    for n, axis in reversed(passes):
        x = transform(x, n=n, axis=axis, norm=norm)
    return x


@composite(x=MATRIX)
def fftn(x: Tensor, /, *, s: Sizes = None, axes: Dims = None, norm: Norm = "backward") -> Tensor:
    """`fft` along each of `axes`, or along all."""
    return _along(fft, x, _passes(x, s, axes), norm)


@composite(x=MATRIX)
def ifftn(x: Tensor, /, *, s: Sizes = None, axes: Dims = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _along(ifft, x, _passes(x, s, axes), norm)


@composite(x=MATRIX)
def rfftn(x: Tensor, /, *, s: Sizes = None, axes: Dims = None, norm: Norm = "backward") -> Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    *others, last = _passes(x, s, axes)
    return _along(fft, _along(rfft, x, [last], norm), others, norm)


@composite(x=MATRIX)
def irfftn(x: Tensor, /, *, s: Sizes = None, axes: Dims = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    *others, last = _passes(x, s, axes)
    return _along(irfft, _along(ifft, x, others, norm), [last], norm)


def _frequencies(steps: Tensor, n: int, d: float, dtype: DType | None) -> Tensor:
    if dtype is not None and dtype not in dtypes.FLOATS:
        raise DTypeError(f"dtype is {NAMES[dtype]}; use a real floating dtype")
    return (steps / (as_float(n) * d)).astype(dtypes.float64 if dtype is None else dtype)


@composite(Tag.FACTORY, n=4)
def fftfreq(n: Size, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """The frequency of each element of an `fft` of `n` samples that lie `d` apart."""
    return _frequencies((creation.arange(_points(n), device=device) + n // 2) % n - n // 2, n, d, dtype)


@composite(Tag.FACTORY, n=4)
def rfftfreq(n: Size, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """The frequency of each element of an `rfft` of `n` samples that lie `d` apart."""
    return _frequencies(creation.arange(_points(n) // 2 + 1, device=device), n, d, dtype)


@composite(x=VECTOR)
def fftshift(x: Tensor, /, *, axes: Axes = None) -> Tensor:
    """A spectrum with frequency zero moved to the middle."""
    dims = wrap_axes(axes, x.ndim)
    return joining.roll(x, [x.shape[dim] // 2 for dim in dims], axis=dims)


@composite(x=VECTOR)
def ifftshift(x: Tensor, /, *, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    dims = wrap_axes(axes, x.ndim)
    return joining.roll(x, [-(x.shape[dim] // 2) for dim in dims], axis=dims)
