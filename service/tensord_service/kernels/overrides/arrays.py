"""What the default kernels ask of a device, and the few helpers that they share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from tensord.spec.dtypes import Array, DType, bfloat16
from tensord.spec.sizes import Shape
from tensord_service.dispatch.tensor import Tensor

T = TypeVar("T")
Native: TypeAlias = Any  # an array of the device's own library
Pointwise: TypeAlias = Callable[..., Native]  # takes operands that broadcast, and `out`, which may be None


class Arrays(Protocol):
    """A device's array library. All but `run` is for use inside `run`."""

    def __hash__(self) -> int: ...

    @property
    def xp(self) -> Any:
        """Its Array API namespace."""

    def run(self, work: Callable[[], T]) -> T: ...
    def unwrap(self, tensor: Tensor) -> Native: ...

    def wrap(self, array: Native, sources: Sequence[Tensor] = ()) -> Tensor:
        """A result, which may be a view of one of `sources`."""

    def empty(self, shape: Shape, dtype: DType) -> Native: ...
    def from_host(self, array: Array) -> Native: ...

    def ufunc(self, name: str, dtype: DType) -> Any:
        """NumPy's ufunc of this name, or `erf`, for computing in this dtype."""

    def map(self, function: Pointwise, operands: Sequence[Native], shape: Shape, dtype: DType, out: Native) -> Native:
        """Apply a function to every element, in `out` unless that is None."""

    def add_at(self, x: Native, key: tuple[Native, ...], values: Native) -> None:
        """`x[key] += values`, where positions that repeat all count."""

    def checking_matrices(self) -> AbstractContextManager[object]:
        """In this block, a failed factorization raises NumPy's `LinAlgError`."""


def cast(array: Native, dtype: DType) -> Native:
    return array if array.dtype == dtype else array.astype(dtype)


def summand(array: Native, dtype: DType) -> Native:
    """The operand of a floating-point sum or product with this result dtype, cast only if that rounds it."""
    return array if array.dtype == dtype or np.can_cast(array.dtype, dtype) else array.astype(dtype)


def into(out: Native, result: Native, dtype: DType) -> Native:
    """Ends a `Pointwise` that cannot write to `out` itself."""
    if out is None:
        return cast(result, dtype)
    out[...] = result
    return out


def rounded(scalar: Any, dtype: DType) -> Any:
    """A Python scalar in this dtype. bfloat16 itself takes no integer beyond int64."""
    return dtype.type(float(scalar) if dtype.type is bfloat16.type else scalar)


def as_array(arrays: Arrays, operand: Any, dtype: DType) -> Native:
    """A Python scalar or an array, as an array of this dtype."""
    return cast(operand, dtype) if hasattr(operand, "dtype") else arrays.from_host(np.asarray(rounded(operand, dtype)))
