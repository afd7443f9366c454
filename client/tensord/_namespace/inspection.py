"""The Array API standard's functions for inspecting dtypes, shapes and devices."""

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensord._client.service import resolve_device
from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, error_prefix, show
from tensord.spec.ops.parameters import as_scalar
from tensord.spec.promotion import SCALAR_DTYPES, Scalar, common_dtype, promote, promote_with_numpy_scalar
from tensord.spec.sizes import MAX_RANK, Shape, broadcast, new_shape
from tensord.spec.tensor import Tensor

Kind: TypeAlias = DType | str | tuple[DType | str, ...]

_KINDS = {
    "bool": (dtypes.bool_,),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEXES,
    "numeric": (*dtypes.INTEGERS, *dtypes.FLOATS, *dtypes.COMPLEXES),
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any) -> DType:
    return dtypes.as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """Return the limits of a floating dtype, or of the parts of a complex dtype."""
    dtype = dtypes.real_of(_dtype_of(type))
    if dtype not in dtypes.FLOATS:
        raise DTypeError(f"finfo: {NAMES[dtype]} is not a floating dtype")
    info = dtypes.finfo(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    """Return the limits of an integer dtype."""
    dtype = _dtype_of(type)
    if dtype not in dtypes.INTEGERS:
        raise DTypeError(f"iinfo: {NAMES[dtype]} is not an integer dtype")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DType, kind: Kind) -> bool:
    """Return whether `dtype` matches `kind`: a dtype, a name such as `"real floating"`, or a tuple of these."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise InvalidArgumentError(f"isdtype: {show(kind)} is not a kind; use one of {', '.join(map(repr, _KINDS))}")
    return dtypes.as_dtype(dtype) in (_KINDS[kind] if isinstance(kind, str) else (dtypes.as_dtype(kind),))


def result_type(*arrays_and_dtypes: Tensor | Scalar | DType) -> DType:
    """Return the dtype to which these tensors, scalars and dtypes promote."""
    with error_prefix("result_type"):
        if not arrays_and_dtypes:
            raise InvalidArgumentError("give at least one tensor or dtype")
        scalars: list[Any] = [value for value in arrays_and_dtypes if isinstance(value, np.generic)]
        others = [value for value in arrays_and_dtypes if not isinstance(value, np.generic)]
        kinds = [kind if (kind := type(as_scalar(value))) in SCALAR_DTYPES else _dtype_of(value) for value in others]
        if all(isinstance(kind, type) for kind in kinds):
            return common_dtype(*kinds, *map(_dtype_of, scalars))
        return functools.reduce(promote_with_numpy_scalar, scalars, common_dtype(*kinds))


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Return whether `from_` is cast to `to` implicitly, which is when the two promote to `to`."""
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    try:
        return promote(source, target) == target
    except DTypeError:
        return False


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape to which these shapes broadcast."""
    with error_prefix("broadcast_shapes"):
        return broadcast(*map(new_shape, shapes))


class Info:
    """The capabilities, dtypes and devices of the current service."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return resolve_device(None)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        floating = {"real floating": dtypes.float64, "complex floating": dtypes.complex128}
        return {**floating, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, DType]:
        """Return the dtypes that the standard names. Every device also has float16 and bfloat16."""
        standard = [dtype for dtype in NAMES if dtype not in dtypes.HALVES]
        return {NAMES[dtype]: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}

    def devices(self) -> tuple[str, ...]:
        session = resolve_device(None).session
        reply = session.connection.send_json("/v1/devices")
        return tuple([session.device(device["name"]) for device in reply["devices"]])


def __array_namespace_info__() -> Info:
    """Return the object that has the standard's inspection methods."""
    return Info()
