"""Whatever a caller gives as a tensor, as a NumPy array that shares its memory where it can."""

import ctypes
import sys
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, show

_DLPACK_CPU_DEVICES = (1, 3, 11)  # plain memory, and that pinned for CUDA or ROCm


def is_array(value: object) -> bool:
    return not isinstance(value, np.generic | type) and (hasattr(value, "__dlpack__") or hasattr(value, "__array__"))


def to_array(value: Any) -> Array:
    if "numpy.ma" in sys.modules and np.ma.is_masked(value):
        raise InvalidArgumentError("it has masked elements, and missing values are not supported; fill them in")
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        array = _from_dlpack(value)
    else:
        array = _from_python(value)
    dtypes.native(array.dtype)
    return array


def _from_python(value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidArgumentError("the data is ragged: its rows differ in length or depth") from None
    # NumPy turns integers beyond int64 into floats or objects, without a word.
    suspect = array.dtype == object or (array.dtype == np.float64 and (np.abs(array) >= 2.0**63).any())
    if suspect and not is_array(value):
        leaves = np.asarray(value, object).reshape(-1).tolist()
        if all(isinstance(leaf, int) for leaf in leaves):
            if all(0 <= leaf < 2**64 for leaf in leaves):
                return np.asarray(value, np.uint64)
            raise InvalidArgumentError(f"the integer {show(max(leaves, key=abs))} does not fit int64")
    return array


def _from_dlpack(value: Any) -> Array:
    try:
        if value.__dlpack_device__()[0] not in _DLPACK_CPU_DEVICES:
            raise BufferError("it is not in the CPU's memory")
        if getattr(value, "is_neg", bool)():  # PyTorch would export a lazily negated tensor without its sign
            value = value.resolve_neg()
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
