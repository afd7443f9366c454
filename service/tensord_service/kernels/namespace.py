"""The `Namespace` class, through which the shared kernels reach an array library."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, Array, DType, int64
from tensord.spec.promotion import SCALAR_DTYPES
from tensord.spec.sizes import Shape
from tensord.spec.tensor import TensorType

Native: TypeAlias = Any  # An array of the library, such as a NumPy or a JAX array.
# A kernel takes the namespace, the type of the first result and the op's arguments. The caller casts its results.
Function: TypeAlias = Callable[..., Any]


def is_array(entry: object) -> bool:
    return hasattr(entry, "dtype")


def round_scalar(scalar: Any, dtype: DType) -> Any:
    """Convert a Python scalar to a NumPy scalar. bfloat16 goes through float, as it takes no integer beyond int64."""
    return dtype.type(float(scalar) if dtype.type is dtypes.bfloat16.type else scalar)


class Namespace:
    """An Array API library `xp` on one device, with helpers that take tensord's dtypes.

    The defaults suit a library that has NumPy's dtypes and exceptions. Subclasses adapt other libraries.
    """

    xp: Any
    to_host: Callable[[Native], Array]  # Only the scans and `bitcast` use it, and the CPU and CUDA have their own.
    dtypes: Collection[DType] = NAMES
    raises_on_failure = True  # False if a failed factorization may return NaN instead of raising.
    _device: Any = None

    def from_host(self, array: Array) -> Native:
        """Convert a NumPy array to an array of the library, which may share its memory."""
        return array

    def raising_linalg_errors(self) -> AbstractContextManager[object]:
        """Return a context in which the library raises an error for a failed factorization."""
        return nullcontext()

    def dtype(self, dtype: DType) -> Any:
        """Return the library's dtype for one of tensord's."""
        return dtype

    def dtype_of(self, x: Native) -> DType:
        return x.dtype  # type: ignore[no-any-return]

    def type_of(self, operand: Any) -> Any:
        """Return the shape and dtype of an array, as an op's rule takes them. A Python scalar is returned as it is."""
        return operand if type(operand) in SCALAR_DTYPES else TensorType(tuple(operand.shape), self.dtype_of(operand))

    def cast(self, operand: Any, dtype: DType) -> Native:
        """Convert a Python scalar or an array to an array of this dtype."""
        native = self.dtype(dtype)
        if type(operand) in SCALAR_DTYPES:
            return self.from_host(np.array(round_scalar(operand, dtype)))
        if operand.dtype == native:
            return operand
        if dtype == dtypes.bool_ and self.dtype_of(operand) in dtypes.COMPLEXES:
            return operand != 0
        return self.xp.astype(operand, native)

    def widen(self, x: Native) -> Native:
        """Cast half precision to float32, and bool to int8, for which the standard defines arithmetic and order."""
        dtype = self.dtype_of(x)
        return self.cast(x, dtypes.int8 if dtype == dtypes.bool_ else dtypes.compute_dtype(dtype))

    def to_sum_dtype(self, operand: Any, dtype: DType) -> Native:
        """Round to `dtype`, and then widen for adding or multiplying. All integers can wrap around in int64."""
        wide_dtype = dtypes.compute_dtype(dtype) if dtypes.is_inexact(dtype) else dtypes.int64
        return self.cast(self.cast(operand, dtype), wide_dtype)

    def prepare_accumulation(self, x: Native, dtype: DType) -> tuple[Native, DType]:
        """Return the terms of a sum or product whose result has `dtype`, and the dtype to accumulate them in."""
        x, double = self.to_sum_dtype(x, dtype), dtypes.to_double(dtype)
        return x, double if dtypes.is_inexact(dtype) and double in self.dtypes else self.dtype_of(x)

    def arange(self, stop: int, start: int = 0, dtype: DType = int64) -> Native:
        return self.xp.arange(start, stop, dtype=self.dtype(dtype), device=self._device)

    def zeros(self, shape: Shape, dtype: DType) -> Native:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self._device)

    def flatten(self, x: Native) -> Native:
        return self.xp.reshape(x, (math.prod(x.shape),))

    def flatnonzero(self, mask: Native) -> Native:
        """Return the indices at which a vector of bools is true."""
        return self.cast(self.xp.nonzero(mask)[0], dtypes.int64)
