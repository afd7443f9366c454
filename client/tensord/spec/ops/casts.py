"""Ops that convert a tensor to another dtype, layout or device, and that split or build complex numbers."""

from typing import Literal, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops.definition import VECTOR, Tag, primitive
from tensord.spec.ops.elementwise import real_floating
from tensord.spec.promotion import check_cast, promote
from tensord.spec.sizes import broadcast, require
from tensord.spec.tensor import Tensor, TensorType

__all__ = ["astype", "contiguous", "imag", "make_complex", "real", "to_device"]

COMPLEX_VECTOR = {"dtype": "complex128", "data": [[1, 2], [3, -4]]}


def _astype(x: Tensor, dtype: DType, copy: bool, device: str | None) -> tuple[TensorType]:
    check_cast("x", x.dtype, dtype)
    return (TensorType(x.shape, dtype),)


@primitive(_astype, Tag.POINTWISE, Tag.CONVERSION, x=VECTOR, dtype="int32")
def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Return `x` converted to `dtype`, and moved to `device` if one is given.

    A float is converted to an integer by rounding towards zero, and the result is unspecified if it does not fit. With
    `copy=False`, the SDK returns `x` itself if nothing needs to change.
    """


@primitive(lambda x, device: (TensorType(x.shape, x.dtype),), Tag.CONVERSION, x=VECTOR, device="cpu")
def to_device(x: Tensor, device: str, /) -> Tensor:
    """Return `x` on another device of the same service."""


MemoryFormat: TypeAlias = Literal["contiguous", "channels_last", "channels_last_3d"]


def format_order(memory_format: str, rank: int) -> tuple[int, ...]:
    """Return the dims of a memory format in order of decreasing stride."""
    if memory_format == "contiguous":
        return tuple(range(rank))
    if rank != (required := 4 if memory_format == "channels_last" else 5):
        raise InvalidArgumentError(f"{memory_format} is for a tensor of {required} dims, and this one has {rank}")
    return (0, *range(2, rank), 1)


def _contiguous(x: Tensor, memory_format: str) -> tuple[TensorType]:
    format_order(memory_format, x.ndim)
    return (TensorType(x.shape, x.dtype),)


@primitive(_contiguous, Tag.CONVERSION, x=VECTOR)
def contiguous(x: Tensor, /, *, memory_format: MemoryFormat = "contiguous") -> Tensor:
    """Return `x` stored contiguously in the service's memory, copying it only if necessary.

    `memory_format` is `contiguous` for row-major order, or `channels_last` (4 dims) or `channels_last_3d` (5 dims) to
    give dim 1 the smallest stride.
    """


def _bitcast(x: Tensor, dtype: DType) -> tuple[TensorType]:
    if x.ndim != 1:
        raise InvalidArgumentError(f"x has shape {x.shape}, but must be a vector")
    size = x.shape[0] * x.dtype.itemsize
    require(size % dtype.itemsize == 0, lambda: f"x has {size} bytes, but must have a multiple of {dtype.itemsize}")
    return (TensorType((size // dtype.itemsize,), dtype),)


@primitive(_bitcast, Tag.INTERNAL, x=VECTOR, dtype="int64")
def bitcast(x: Tensor, dtype: DType, /) -> Tensor:
    """Return the little-endian bytes of the vector `x` as a vector of `dtype`. As a bool, a nonzero byte is true."""


def _part(x: Tensor) -> tuple[TensorType]:
    return (TensorType(x.shape, dtypes.real_of(x.dtype)),)


@primitive(_part, Tag.POINTWISE, Tag.VIEW, x=COMPLEX_VECTOR)
def real(x: Tensor, /) -> Tensor:
    """Return a view of the real part of each element."""


@primitive(_part, Tag.POINTWISE, Tag.VIEW, x=COMPLEX_VECTOR)
def imag(x: Tensor, /) -> Tensor:
    """Return a view of the imaginary part of each element. For a real tensor, the result is all zeros."""


def _from_parts(real: Tensor, imag: Tensor) -> tuple[TensorType]:
    dtype = dtypes.complex_of(real_floating(promote(real.dtype, imag.dtype)))
    return (TensorType(broadcast(real.shape, imag.shape), dtype),)


@primitive(_from_parts, Tag.POINTWISE, real=[1.0, 3.0], imag=[2.0, -4.0])
def make_complex(real: Tensor, imag: Tensor, /) -> Tensor:
    """Return the complex numbers with these real and imaginary parts.

    Unlike `real + 1j * imag`, this preserves infinities and signed zeros.
    """
