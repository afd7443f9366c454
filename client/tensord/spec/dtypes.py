"""The dtypes that tensord has. A dtype is NumPy's own object, in native byte order."""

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
# NumPy works out `dtype.name` anew on each call, which a small request would notice.
NAMES = {dtype: name for name, dtype in BY_NAME.items()}


def from_name(name: object) -> DType:
    """The dtype with this name on the wire."""
    if isinstance(name, str) and name in BY_NAME:
        return BY_NAME[name]
    raise DTypeError(f"{show(name)} is not a dtype; use one of {', '.join(BY_NAME)}")


def native(dtype: DType) -> DType:
    """Our dtype for a NumPy one of either byte order."""
    if dtype in NAMES:
        return dtype
    if not dtype.isnative and (swapped := dtype.newbyteorder("=")) in NAMES:
        return swapped
    raise DTypeError(f"an array of dtype {show(str(dtype))} is not a tensor; use one of {', '.join(BY_NAME)}")


def is_inexact(dtype: DType) -> bool:
    return dtype in FLOATS or dtype in COMPLEXES


def to_inexact(dtype: DType) -> DType:
    """The dtype in which a function of real numbers takes this one."""
    return dtype if is_inexact(dtype) else float64


def compute_dtype(dtype: DType) -> DType:
    """Half precision is computed in float32, and rounded once."""
    return float32 if dtype in HALVES else dtype


def to_double(dtype: DType) -> DType:
    """The double-precision dtype of a floating or complex one. Any other stays as it is."""
    return complex128 if dtype in COMPLEXES else float64 if dtype in FLOATS else dtype


def real_of(dtype: DType) -> DType:
    return float32 if dtype == complex64 else float64 if dtype == complex128 else dtype


def complex_of(dtype: DType) -> DType:
    return complex64 if dtype in (*HALVES, float32, complex64) else complex128


def finfo(dtype: DType) -> Any:
    """NumPy's `finfo`, for bfloat16 too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def as_dtype(given: object) -> DType:
    """The dtype that a caller means: by its name, or by NumPy's or Python's type."""
    if isinstance(given, np.dtype | type):
        return native(np.dtype(given))
    return from_name(given)
