"""Convert whatever a caller passes as a tensor to a NumPy array, sharing its memory where possible."""

import ctypes
from typing import Any

import numpy as np

from tensord._arrays.lists import read_list
from tensord._tables.frames import is_frame_or_series, read_frame
from tensord.spec import dtypes, exact, missing
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.promotion import check_cast, is_same_kind_or_lower
from tensord.spec.tensor import Tensor

_DLPACK_CPU_DEVICES = (1, 3, 11)  # Ordinary memory, and memory pinned for CUDA or ROCm.


def is_array(value: object) -> bool:
    return not isinstance(value, np.generic | type) and (hasattr(value, "__dlpack__") or hasattr(value, "__array__"))


def to_array(value: Any) -> Array:
    """Convert an array, a tensor, a data frame, a series or nested lists to a NumPy array of a supported dtype."""
    if isinstance(value, np.ndarray):
        data, mask = missing.split(value)
        dtypes.native(data.dtype)
        return missing.join(np.asarray(data), mask)
    if isinstance(value, Tensor):
        value._check_implicit_read("the call")
        array = value.numpy()
    elif is_frame_or_series(value):
        array = read_frame(value)
    elif hasattr(value, "__dlpack__"):
        array = _from_dlpack(value)
    elif is_array(value):
        array = _from_array_protocol(value)
    else:
        array = read_list(value)
    dtypes.native(array.dtype)
    return array


def snapshot_of(value: Any, dtype: DType | None) -> Array:
    """Return a private copy of the data, row-major and in native byte order, cast to `dtype` if that is given."""
    if dtype is not None and isinstance(value, int | float | list | tuple | range):
        return read_list(value, dtype)
    array, mask = missing.split(read_frame(value, dtype) if is_frame_or_series(value) else to_array(value))
    source = dtypes.native(array.dtype)
    target = source if dtype is None else dtype
    check_cast("the data", source, target)
    with np.errstate(all="ignore"):
        array = np.array(array, target, order="C")
    return missing.join(array, None if mask is None else mask.copy())


def cast_input(value: Any, dtype: DType | None, declared_by: str) -> Array:
    """Convert an input to its declared dtype. `declared_by` names the declaration in the error message.

    It raises an error for a value that is out of range, and for a cast to a lower kind, such as float to integer.
    """
    array = to_array(value)
    if dtype is None or array.dtype == dtype:
        return array
    if array.size and not is_same_kind_or_lower(source := dtypes.native(array.dtype), dtype):
        raise DTypeError(f"it is {dtypes.NAMES[source]}, but {declared_by} is {dtypes.NAMES[dtype]}")
    exact.require_in_range(array, dtype)
    return snapshot_of(array, dtype)


def _from_array_protocol(value: Any) -> Array:
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"NumPy cannot read this {type(value).__name__}: {error}") from None


def _from_dlpack(value: Any) -> Array:
    try:
        if value.__dlpack_device__()[0] not in _DLPACK_CPU_DEVICES:
            raise BufferError("it is not in the CPU's memory")
        if hasattr(value, "resolve_neg"):  # PyTorch negates and conjugates lazily, which DLPack cannot express.
            value = value.resolve_neg().resolve_conj()
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError):
            return np.from_dlpack(_Bfloat16Bits(value)).view(dtypes.bfloat16)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read this {type(value).__name__} through DLPack: {error}") from None


class _DLTensor(ctypes.Structure):
    """The leading fields of DLPack's `DLTensor` struct."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Bfloat16Bits:
    """A wrapper that exports a bfloat16 array as uint16, because NumPy's DLPack reader lacks bfloat16."""

    _UINT, _BFLOAT = 1, 4

    def __init__(self, value: Any) -> None:
        self._value = value

    def __dlpack_device__(self) -> Any:
        return self._value.__dlpack_device__()

    def __dlpack__(self, **_: Any) -> Any:
        capsule = self._value.__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = _DLTensor.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
        if (tensor.code, tensor.bits) != (self._BFLOAT, 16):
            raise BufferError("tensord has no such dtype")
        tensor.code = self._UINT
        return capsule
