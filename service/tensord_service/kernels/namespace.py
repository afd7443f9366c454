"""An Array API namespace on one device, spoken to in tensord's dtypes."""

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

Native: TypeAlias = Any  # an array of the library
# Takes the namespace, the type of the first result, and the op's arguments. The caller casts what it gives.
Function: TypeAlias = Callable[..., Any]


def is_array(entry: object) -> bool:
    return hasattr(entry, "dtype")


def rounded(scalar: Any, dtype: DType) -> Any:
    """A Python scalar in this dtype. bfloat16 itself takes no integer beyond int64."""
    return dtype.type(float(scalar) if dtype.type is dtypes.bfloat16.type else scalar)


class Namespace:
    """As it stands, it suits a library that has NumPy's dtypes and exceptions. A plug-in's overrides more of it."""

    xp: Any
    to_host: Callable[[Native], Array]  # only the scans need it, and NumPy and CuPy have their own
    dtypes: Collection[DType] = NAMES
    raises_on_failure = True  # whether a failed factorization is sure to raise an error, and not to give NaN
    _device: Any = None

    def from_host(self, array: Array) -> Native:
        """It may keep the array that it gets."""
        return array

    def raising_linalg_errors(self) -> AbstractContextManager[object]:
        """In this block, the library looks for failed factorizations."""
        return nullcontext()

    def dtype(self, dtype: DType) -> Any:
        return dtype

    def dtype_of(self, x: Native) -> DType:
        return x.dtype  # type: ignore[no-any-return]

    def type_of(self, operand: Any) -> Any:
        """An array as a rule sees it. A Python scalar stays."""
        return operand if type(operand) in SCALAR_DTYPES else TensorType(tuple(operand.shape), self.dtype_of(operand))

    def cast(self, operand: Any, dtype: DType) -> Native:
        """A Python scalar or an array, as an array of this dtype."""
        native = self.dtype(dtype)
        if type(operand) in SCALAR_DTYPES:
            return self.from_host(np.array(rounded(operand, dtype)))
        if operand.dtype == native:
            return operand
        if dtype == dtypes.bool_ and self.dtype_of(operand) in dtypes.COMPLEXES:
            return operand != 0
        return self.xp.astype(operand, native)

    def widened(self, x: Native) -> Native:
        """In a dtype that has the standard's arithmetic and order."""
        dtype = self.dtype_of(x)
        return self.cast(x, dtypes.int8 if dtype == dtypes.bool_ else dtypes.compute_dtype(dtype))

    def arange(self, stop: int, start: int = 0, dtype: DType = int64) -> Native:
        return self.xp.arange(start, stop, dtype=self.dtype(dtype), device=self._device)

    def zeros(self, shape: Shape, dtype: DType) -> Native:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self._device)

    def flat(self, x: Native) -> Native:
        return self.xp.reshape(x, (math.prod(x.shape),))

    def positions(self, mask: Native) -> Native:
        """Where a vector of bools is true."""
        return self.cast(self.xp.nonzero(mask)[0], dtypes.int64)
