"""The protocol's names for dtypes. It has no complex ones, so those are sent as pairs in a last dim."""

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError, show

DTYPES = {
    "BOOL": dtypes.bool_,
    "INT8": dtypes.int8, "INT16": dtypes.int16, "INT32": dtypes.int32, "INT64": dtypes.int64,
    "UINT8": dtypes.uint8, "UINT16": dtypes.uint16, "UINT32": dtypes.uint32, "UINT64": dtypes.uint64,
    "FP16": dtypes.float16, "BF16": dtypes.bfloat16, "FP32": dtypes.float32, "FP64": dtypes.float64,
}  # fmt: skip
_REAL_OF = {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}
_COMPLEX_OF = {real: complex for complex, real in _REAL_OF.items()}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_named(datatype: object) -> DType:
    if type(datatype) is not str or datatype not in DTYPES:
        raise DTypeError(f"datatype {show(datatype)} is not supported; use one of {', '.join(DTYPES)}")
    return DTYPES[datatype]


def name_of(dtype: DType) -> str:
    return _NAMES[_REAL_OF.get(dtype, dtype)]


def from_pairs(array: Array) -> Array:
    """Convert an array whose last dim holds real and imaginary parts to a complex one."""
    if array.dtype not in _COMPLEX_OF or array.shape[-1:] != (2,):
        raise DTypeError("complex_pairs names it, so it must be FP32 or FP64, with a last dim of 2")
    return array.reshape(-1).view(_COMPLEX_OF[array.dtype]).reshape(array.shape[:-1])


def as_pairs(array: Array) -> Array:
    """View a complex array, of any strides, as one whose last dim holds the real and imaginary parts."""
    return array[..., np.newaxis].view(_REAL_OF[array.dtype])
