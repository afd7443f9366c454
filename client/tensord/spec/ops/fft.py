"""The Fourier transforms of the Array API standard.

`n`, or `s` for several axes, truncates the signal or pads it with zeros to that length. `norm` says which direction is
divided by the length: `backward` for the inverse transform, `forward` for the forward one, and `ortho` for both, by its
square root.
"""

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


def _check_length(n: Size) -> Size:
    require(n > 0, lambda: f"a transform needs at least one point, not {n}")
    return n


def _fft(x: Tensor, n: int | None, axis: int, norm: Norm) -> tuple[TensorType]:
    axis = wrap_axis(axis, x.ndim)
    shape = new_shape(with_size(x.shape, axis, _check_length(x.shape[axis] if n is None else n)))
    return (TensorType(shape, dtypes.complex_of(x.dtype)),)


def _rfft(x: Tensor, n: int | None, axis: int, norm: Norm) -> tuple[TensorType]:
    if x.dtype in dtypes.COMPLEXES:
        raise DTypeError(f"x is {NAMES[x.dtype]}, and this transform takes real numbers; use fft")
    [complex_result] = _fft(x, n, axis, norm)
    return (
        TensorType(
            with_size(complex_result.shape, axis % x.ndim, complex_result.shape[axis] // 2 + 1), complex_result.dtype
        ),
    )


def _irfft(x: Tensor, n: int | None, axis: int, norm: Norm) -> tuple[TensorType]:
    [complex_result] = _fft(x, 2 * (x.shape[wrap_axis(axis, x.ndim)] - 1) if n is None else n, axis, norm)
    return (TensorType(complex_result.shape, dtypes.real_of(complex_result.dtype)),)


@primitive(_fft, Tag.FOURIER, x=VECTOR)
def fft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the discrete Fourier transform of `x` along `axis`."""


@primitive(_fft, Tag.FOURIER, x=VECTOR)
def ifft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse discrete Fourier transform of `x` along `axis`."""


@primitive(_rfft, Tag.FOURIER, x=VECTOR)
def rfft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the Fourier transform of a real signal along `axis`, at its `n // 2 + 1` non-negative frequencies."""


@primitive(_irfft, Tag.FOURIER, x=VECTOR)
def irfft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the real signal whose `rfft` is `x`. Its length `n` defaults to `2 * (x.shape[axis] - 1)`."""


@composite(x=VECTOR)
def hfft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the real spectrum of a signal with Hermitian symmetry, given the first half of that signal."""
    return irfft(elementwise.conj(x), n=n, axis=axis, norm=_OPPOSITE[norm])


@composite(x=VECTOR)
def ihfft(x: Tensor, /, *, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the first half of the Hermitian signal whose real spectrum is `x`. This is the inverse of `hfft`."""
    return elementwise.conj(rfft(x, n=n, axis=axis, norm=_OPPOSITE[norm]))


def _plan_transforms(x: Tensor, s: Sizes, axes: Dims) -> list[tuple[int | None, int]]:
    """Return the `n` and `axis` of each 1-d transform.

    Without `axes`, `s` applies to the last dims. A size of -1 in `s` means the whole dim.
    """
    dims = wrap_axes(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    if not dims or (s is not None and len(s) != len(dims)):
        raise InvalidArgumentError(f"s is {show(s)} and the axes are {dims}; both need the same length, at least 1")
    return [
        (None if s is None else x.shape[dim] if statically_equal(s[i], -1) else s[i], dim) for i, dim in enumerate(dims)
    ]


def _apply(transform: Callable[..., Tensor], x: Tensor, transforms: list[tuple[int | None, int]], norm: Norm) -> Tensor:
    for n, axis in reversed(transforms):
        x = transform(x, n=n, axis=axis, norm=norm)
    return x


@composite(x=MATRIX)
def fftn(x: Tensor, /, *, s: Sizes = None, axes: Dims = None, norm: Norm = "backward") -> Tensor:
    """Return the discrete Fourier transform of `x` over `axes`, which by default are all of its dims."""
    return _apply(fft, x, _plan_transforms(x, s, axes), norm)


@composite(x=MATRIX)
def ifftn(x: Tensor, /, *, s: Sizes = None, axes: Dims = None, norm: Norm = "backward") -> Tensor:
    """Return the inverse discrete Fourier transform of `x` over `axes`, which by default are all of its dims."""
    return _apply(ifft, x, _plan_transforms(x, s, axes), norm)


@composite(x=MATRIX)
def rfftn(x: Tensor, /, *, s: Sizes = None, axes: Dims = None, norm: Norm = "backward") -> Tensor:
    """Return the Fourier transform of a real tensor: `rfft` along the last of `axes`, and `fft` along the others."""
    *others, last = _plan_transforms(x, s, axes)
    return _apply(fft, _apply(rfft, x, [last], norm), others, norm)


@composite(x=MATRIX)
def irfftn(x: Tensor, /, *, s: Sizes = None, axes: Dims = None, norm: Norm = "backward") -> Tensor:
    """Return the real tensor whose `rfftn` is `x`."""
    *others, last = _plan_transforms(x, s, axes)
    return _apply(irfft, _apply(ifft, x, others, norm), [last], norm)


def _frequencies(steps: Tensor, n: int, d: float, dtype: DType | None) -> Tensor:
    if dtype is not None and dtype not in dtypes.FLOATS:
        raise DTypeError(f"dtype is {NAMES[dtype]}; use a real floating dtype")
    return (steps / (as_float(n) * d)).astype(dtypes.float64 if dtype is None else dtype)


@composite(Tag.FACTORY, n=4)
def fftfreq(n: Size, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return the frequency of each element of the `fft` of `n` samples that are spaced `d` apart."""
    return _frequencies((creation.arange(_check_length(n), device=device) + n // 2) % n - n // 2, n, d, dtype)


@composite(Tag.FACTORY, n=4)
def rfftfreq(n: Size, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return the frequency of each element of the `rfft` of `n` samples that are spaced `d` apart."""
    return _frequencies(creation.arange(_check_length(n) // 2 + 1, device=device), n, d, dtype)


@composite(x=VECTOR)
def fftshift(x: Tensor, /, *, axes: Axes = None) -> Tensor:
    """Return a spectrum rolled along `axes` so that the zero frequency is in the middle."""
    dims = wrap_axes(axes, x.ndim)
    return joining.roll(x, [x.shape[dim] // 2 for dim in dims], axis=dims)


@composite(x=VECTOR)
def ifftshift(x: Tensor, /, *, axes: Axes = None) -> Tensor:
    """Return a spectrum rolled along `axes` so that the zero frequency is first again. This undoes `fftshift`."""
    dims = wrap_axes(axes, x.ndim)
    return joining.roll(x, [-(x.shape[dim] // 2) for dim in dims], axis=dims)
