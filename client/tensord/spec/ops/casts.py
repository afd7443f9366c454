"""The same values in another dtype, layout or device, and the parts of complex numbers."""

from typing import Literal, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops.definition import VECTOR, Tag, primitive
from tensord.spec.ops.elementwise import real_floating
from tensord.spec.promotion import check_cast, promote
from tensord.spec.sizes import broadcast
from tensord.spec.tensor import Tensor, TensorType

__all__ = ["astype", "contiguous", "imag", "make_complex", "real", "to_device"]

COMPLEX_VECTOR = {"dtype": "complex128", "data": [[1, 2], [3, -4]]}


def _astype(x: Tensor, dtype: DType, copy: bool, device: str | None) -> tuple[TensorType]:
    check_cast("x", x.dtype, dtype)
    return (TensorType(x.shape, dtype),)


@primitive(_astype, Tag.POINTWISE, Tag.CONVERSION, x=VECTOR, dtype="int32")
def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """`x` in another dtype, and on another device if one is named.

    A float becomes an integer towards zero; one that does not fit gives an unspecified value. With `copy=False`, the
    SDK gives `x` itself if nothing changes.
    """


@primitive(lambda x, device: (TensorType(x.shape, x.dtype),), Tag.CONVERSION, x=VECTOR, device="cpu")
def to_device(x: Tensor, device: str, /) -> Tensor:
    """`x` on another device of the service."""


MemoryFormat: TypeAlias = Literal["contiguous", "channels_last", "channels_last_3d"]


def format_order(memory_format: str, rank: int) -> tuple[int, ...]:
    """The dims from the slowest in memory to the fastest."""
    if memory_format == "contiguous":
        return tuple(range(rank))
    if rank != (wanted := 4 if memory_format == "channels_last" else 5):
        raise InvalidArgumentError(f"{memory_format} is for a tensor of {wanted} dims, and this one has {rank}")
    return (0, *range(2, rank), 1)


def _contiguous(x: Tensor, memory_format: str) -> tuple[TensorType]:
    format_order(memory_format, x.ndim)
    return (TensorType(x.shape, x.dtype),)


@primitive(_contiguous, Tag.CONVERSION, x=VECTOR)
def contiguous(x: Tensor, /, *, memory_format: MemoryFormat = "contiguous") -> Tensor:
    """`x`, packed in the service's memory in row-major order, or with dim 1 fastest. It copies only if it must."""


def _part(x: Tensor) -> tuple[TensorType]:
    return (TensorType(x.shape, dtypes.real_of(x.dtype)),)


@primitive(_part, Tag.POINTWISE, Tag.VIEW, x=COMPLEX_VECTOR)
def real(x: Tensor, /) -> Tensor:
    """The real parts, as a view."""


@primitive(_part, Tag.POINTWISE, Tag.VIEW, x=COMPLEX_VECTOR)
def imag(x: Tensor, /) -> Tensor:
    """The imaginary parts, as a view. Those of a real tensor are zeros."""


def _from_parts(real: Tensor, imag: Tensor) -> tuple[TensorType]:
    dtype = dtypes.complex_of(real_floating(promote(real.dtype, imag.dtype)))
    return (TensorType(broadcast(real.shape, imag.shape), dtype),)


@primitive(_from_parts, Tag.POINTWISE, real=[1.0, 3.0], imag=[2.0, -4.0])
def make_complex(real: Tensor, imag: Tensor, /) -> Tensor:
    """Complex numbers from their parts. Unlike `real + 1j * imag`, it keeps infinities and signed zeros apart."""
