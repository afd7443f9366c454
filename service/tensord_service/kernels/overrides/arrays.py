"""What the default kernels ask of a device, and the few helpers that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensord.spec.dtypes import DType
from tensord.spec.sizes import Shape
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.namespace import Namespace, Native, is_array

T = TypeVar("T")
Pointwise: TypeAlias = Callable[..., Native]  # takes operands that broadcast, and `out`, which may be None


class Arrays(Namespace, ABC):
    """NumPy or CuPy on one device. All but `run` is for use inside `run`."""

    @abstractmethod
    def run(self, work: Callable[[], T]) -> T: ...
    @abstractmethod
    def unwrap(self, tensor: Tensor) -> Native: ...

    @abstractmethod
    def wrap(self, array: Native, sources: Sequence[Tensor] = ()) -> Tensor:
        """A result, which may be a view of one of `sources`."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Native: ...

    @abstractmethod
    def ufunc(self, name: str, dtype: DType) -> Any:
        """NumPy's ufunc of this name, or `erf`, for computing in this dtype."""

    @abstractmethod
    def map(self, function: Pointwise, operands: Sequence[Native], shape: Shape, dtype: DType, out: Native) -> Native:
        """Apply a function to every element, in `out` unless that is None."""

    @abstractmethod
    def add_at(self, x: Native, key: tuple[Native, ...], values: Native) -> None:
        """`x[key] += values`, where positions that repeat all count."""

    def cast(self, operand: Any, dtype: DType) -> Native:
        return cast(operand, dtype) if is_array(operand) else super().cast(operand, dtype)


def cast(array: Native, dtype: DType) -> Native:
    return array if array.dtype == dtype else array.astype(dtype)


def cast_summand(array: Native, dtype: DType) -> Native:
    """The operand of a floating-point sum or product with this result dtype, cast only if that rounds it."""
    return array if array.dtype == dtype or np.can_cast(array.dtype, dtype) else array.astype(dtype)


def into(out: Native, result: Native, dtype: DType) -> Native:
    """Ends a `Pointwise` that cannot write to `out` itself."""
    if out is None:
        return cast(result, dtype)
    out[...] = result
    return out
