"""Whatever a caller gives as a tensor, as a NumPy array that shares its memory where it can."""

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

_DLPACK_CPU_DEVICES = (1, 3, 11)  # plain memory, and that pinned for CUDA or ROCm


def is_array(value: object) -> bool:
    return not isinstance(value, np.generic | type) and (hasattr(value, "__dlpack__") or hasattr(value, "__array__"))


def to_array(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        data, mask = missing.split(value)
        dtypes.native(data.dtype)
        return missing.join(np.asarray(data), mask)
    if isinstance(value, Tensor):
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
    """A row-major copy in native byte order, which nothing else holds."""
    if dtype is not None and isinstance(value, int | float | list | tuple | range):
        return read_list(value, dtype)
    array, mask = missing.split(read_frame(value, dtype) if is_frame_or_series(value) else to_array(value))
    given = dtypes.native(array.dtype)
    check_cast("the data", given, given if dtype is None else dtype)
    with np.errstate(all="ignore"):
        array = np.array(array, given if dtype is None else dtype, order="C")
    return missing.join(array, None if mask is None else mask.copy())


def as_dtype(given: Any, dtype: DType | None, whose: str) -> Array:
    """Cast to a declared dtype, but never from a higher kind, as from a float to an integer, nor out of range."""
    array = to_array(given)
    if dtype is None or array.dtype == dtype:
        return array
    if array.size and not is_same_kind_or_lower(found := dtypes.native(array.dtype), dtype):
        raise DTypeError(f"it is {dtypes.NAMES[found]}, and {whose} {dtypes.NAMES[dtype]}")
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
        if hasattr(value, "resolve_neg"):  # PyTorch negates and conjugates lazily, and DLPack cannot say so
            value = value.resolve_neg().resolve_conj()
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError):
            return np.from_dlpack(_Bfloat16Bits(value)).view(dtypes.bfloat16)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read this {type(value).__name__} through DLPack: {error}") from None


class _DLTensor(ctypes.Structure):
    """The start of DLPack's struct."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Bfloat16Bits:
    """NumPy's DLPack reader lacks bfloat16, so relabel the export as uint16."""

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
