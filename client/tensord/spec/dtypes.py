"""The supported dtypes, and conversions among them. A dtype is a NumPy dtype object in native byte order."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensord.spec.errors import DTypeError, show

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
INTEGERS = (*SIGNED, *UNSIGNED)
HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
COMPLEXES = (complex64, complex128)

BY_NAME = {dtype.name: dtype for dtype in (bool_, *INTEGERS, *FLOATS, *COMPLEXES)}
# NumPy recomputes `dtype.name` on each access, which is slow enough to matter in a small request.
NAMES = {dtype: name for name, dtype in BY_NAME.items()}


def from_name(name: object) -> DType:
    """Return the dtype that has this name in a request or a reply."""
    if isinstance(name, str) and name in BY_NAME:
        return BY_NAME[name]
    raise DTypeError(f"{show(name)} is not a dtype; use one of {', '.join(BY_NAME)}")


def native(dtype: DType) -> DType:
    """Return the supported dtype for a NumPy dtype of either byte order, or raise `DTypeError`."""
    if dtype in NAMES:
        return dtype
    if not dtype.isnative and (swapped := dtype.newbyteorder("=")) in NAMES:
        return swapped
    raise DTypeError(f"an array of dtype {show(str(dtype))} is not a tensor; use one of {', '.join(BY_NAME)}")


def is_inexact(dtype: DType) -> bool:
    """Return whether the dtype is floating-point or complex."""
    return dtype in FLOATS or dtype in COMPLEXES


def to_inexact(dtype: DType) -> DType:
    """Return float64 for bool and integers, and any other dtype unchanged."""
    return dtype if is_inexact(dtype) else float64


def compute_dtype(dtype: DType) -> DType:
    """Return the dtype to compute in: float32 for half precision, so that only the final result is rounded."""
    return float32 if dtype in HALVES else dtype


def to_double(dtype: DType) -> DType:
    """Return float64 for a floating dtype, complex128 for a complex one, and any other dtype unchanged."""
    if dtype in COMPLEXES:
        return complex128
    return float64 if dtype in FLOATS else dtype


def real_of(dtype: DType) -> DType:
    """Return the dtype of the real part of a number of this dtype."""
    if dtype == complex64:
        return float32
    return float64 if dtype == complex128 else dtype


def complex_of(dtype: DType) -> DType:
    """Return complex64 for a dtype of single or half precision, and complex128 for any other."""
    return complex64 if dtype in (*HALVES, float32, complex64) else complex128


def bounds(dtype: DType) -> tuple[float, float]:
    """Return the lowest and the highest value of a real dtype. For a floating dtype, those are the infinities."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype == bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def finfo(dtype: DType) -> Any:
    """Return the same as `numpy.finfo`, but accept bfloat16 too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def as_dtype(value: object) -> DType:
    """Return the dtype that a name, a NumPy dtype, or a NumPy or Python scalar type stands for."""
    if isinstance(value, np.dtype | type):
        return native(np.dtype(value))
    return from_name(value)
