"""Type promotion. It follows the Array API standard, and PyTorch where the standard leaves a case open."""

import functools
from typing import Any, TypeAlias

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, show
from tensord.spec.sizes import require
from tensord.spec.symbolic.values import SymInt

Scalar: TypeAlias = bool | int | float | complex

SCALAR_DTYPES: dict[type, DType] = {
    bool: dtypes.bool_,
    int: dtypes.int64,
    float: dtypes.float64,
    complex: dtypes.complex128,
}
SCALAR_DTYPES[SymInt] = dtypes.int64
# As in PyTorch, the categories are ordered: bool < integer < floating < complex.
_CATEGORY = {
    dtype: category
    for category, members in enumerate([(dtypes.bool_,), dtypes.INTEGERS, dtypes.FLOATS, dtypes.COMPLEXES])
    for dtype in members
}
# A Python integer must fit the dtype that it is promoted to. Every floating dtype accepts the range of a Python float.
_INTEGER_RANGES = {dtype: range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) for dtype in dtypes.INTEGERS}
_FLOAT_RANGE = range(-(2**1023), 2**1023)


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """Return the dtype to which two tensors are promoted."""
    low, high = sorted((a, b), key=_CATEGORY.__getitem__)
    if a == b or (_CATEGORY[low] < _CATEGORY[high] and not dtypes.is_inexact(low)):
        return high
    common = np.promote_types(dtypes.compute_dtype(a), dtypes.compute_dtype(b))
    if _CATEGORY[common] > _CATEGORY[high]:
        raise DTypeError(f"no integer dtype holds both {NAMES[a]} and {NAMES[b]}; cast one of them with astype")
    return common


def promote_with_scalar(dtype: DType, scalar: type) -> DType:
    """Promote a tensor's dtype with the type of a Python scalar, which matters only if its category is higher."""
    if _CATEGORY[SCALAR_DTYPES[scalar]] <= _CATEGORY[dtype]:
        return dtype
    return dtypes.complex_of(dtype) if scalar is complex else SCALAR_DTYPES[scalar]


def promotion_type(operand: Any) -> DType | type:
    """Return what promotion needs to know of an operand: a tensor's dtype, or a Python scalar's type."""
    return type(operand) if type(operand) in SCALAR_DTYPES else operand.dtype


def common_dtype(*types: DType | type) -> DType:
    """Return the dtype to which operands are promoted, given the `promotion_type` of each."""
    tensor_dtypes = [item for item in types if isinstance(item, np.dtype)]
    # Highest category first, so that the order of the operands cannot matter.
    tensor_dtypes.sort(key=_CATEGORY.__getitem__, reverse=True)
    dtype = functools.reduce(promote, tensor_dtypes) if tensor_dtypes else dtypes.bool_
    return functools.reduce(promote_with_scalar, [item for item in types if isinstance(item, type)], dtype)


def promote_with_numpy_scalar(dtype: DType, scalar: np.generic) -> DType:
    """Promote a tensor's dtype with a NumPy scalar, whose dtype counts as it does in NumPy 2.

    Unlike in NumPy, an integer scalar never widens a floating tensor.
    """
    if not dtypes.is_inexact(dtypes.native(scalar.dtype)):
        return dtype if dtypes.is_inexact(dtype) else np.promote_types(dtype, scalar.dtype)
    if dtype in dtypes.INTEGERS and scalar.dtype != dtypes.bfloat16:
        return np.promote_types(dtype, scalar.dtype)
    return promote(dtype, scalar.dtype)


def fits(scalar: int, dtype: DType) -> bool:
    return scalar in _INTEGER_RANGES.get(dtype, _FLOAT_RANGE)


def check_scalar(name: str, scalar: Scalar, dtype: DType) -> None:
    """Raise an error if the scalar argument `name` cannot be converted to this dtype, by NumPy's rules."""
    if isinstance(scalar, complex):
        check_cast(name, dtypes.complex128, dtype)
    elif isinstance(scalar, SymInt):
        if dtype in _INTEGER_RANGES and dtype.itemsize < 8:  # every size fits in 64 bits
            within = (scalar >= _INTEGER_RANGES[dtype].start) & (scalar < _INTEGER_RANGES[dtype].stop)
            require(within, lambda: f"{name} is {show(scalar)}, which does not fit {NAMES[dtype]}")
    elif isinstance(scalar, int) or dtype in _INTEGER_RANGES:
        is_finite = isinstance(scalar, int) or abs(scalar) < float("inf")
        if not (is_finite and fits(int(scalar), dtype)):
            raise InvalidArgumentError(f"{name} is {show(scalar)}, which does not fit {NAMES[dtype]}")


def check_cast(name: str, source: DType, target: DType) -> None:
    """Raise an error if casting the argument `name` from `source` to `target` would drop imaginary parts."""
    if source in dtypes.COMPLEXES and target not in dtypes.COMPLEXES and target != dtypes.bool_:
        raise DTypeError(f"dtype {NAMES[target]} would drop the imaginary parts of {name}, which is {NAMES[source]}")


def is_same_kind_or_lower(source: DType, target: DType) -> bool:
    """Return whether the category of `source` (bool, integer, floating or complex) is at most that of `target`."""
    return _CATEGORY[source] <= _CATEGORY[target]
