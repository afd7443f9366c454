"""The dtype in which operands meet: the Array API's where it speaks, and PyTorch's elsewhere."""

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
_LEVELS = {
    dtype: level
    for level, kind in enumerate([(dtypes.bool_,), dtypes.INTEGERS, dtypes.FLOATS, dtypes.COMPLEXES])
    for dtype in kind
}
# A Python integer must fit the dtype that it adapts to. The floating ones take whatever a float holds.
_RANGES = {dtype: range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) for dtype in dtypes.INTEGERS}
_FLOAT_RANGE = range(-(2**1023), 2**1023)


@functools.cache
def promote(a: DType, b: DType) -> DType:
    low, high = sorted((a, b), key=_LEVELS.__getitem__)
    if a == b or (_LEVELS[low] < _LEVELS[high] and not dtypes.is_inexact(low)):
        return high
    common = np.promote_types(dtypes.compute_dtype(a), dtypes.compute_dtype(b))
    if _LEVELS[common] > _LEVELS[high]:
        raise DTypeError(f"no integer dtype holds both {NAMES[a]} and {NAMES[b]}; cast one of them with astype")
    return common


def promote_with_scalar(dtype: DType, scalar: type) -> DType:
    """The dtype of a tensor beside a Python scalar, which counts only if it is of a higher kind."""
    if _LEVELS[SCALAR_DTYPES[scalar]] <= _LEVELS[dtype]:
        return dtype
    return dtypes.complex_of(dtype) if scalar is complex else SCALAR_DTYPES[scalar]


def kind_of(operand: Any) -> DType | type:
    """All that promotion looks at: a tensor's dtype, or a scalar's type."""
    return type(operand) if type(operand) in SCALAR_DTYPES else operand.dtype


def common_dtype(*kinds: DType | type) -> DType:
    strong = [kind for kind in kinds if isinstance(kind, np.dtype)]
    # Highest kind first, so that the order of the operands cannot matter.
    strong.sort(key=_LEVELS.__getitem__, reverse=True)
    dtype = functools.reduce(promote, strong) if strong else dtypes.bool_
    return functools.reduce(promote_with_scalar, [kind for kind in kinds if isinstance(kind, type)], dtype)


def promote_with_numpy_scalar(dtype: DType, scalar: np.generic) -> DType:
    """The dtype in which a tensor meets a NumPy scalar, which keeps its own dtype as in NumPy 2.

    Unlike in NumPy, an integer never widens a floating tensor.
    """
    if not dtypes.is_inexact(dtypes.native(scalar.dtype)):
        return dtype if dtypes.is_inexact(dtype) else np.promote_types(dtype, scalar.dtype)
    if dtype in dtypes.INTEGERS and scalar.dtype != dtypes.bfloat16:
        return np.promote_types(dtype, scalar.dtype)
    return promote(dtype, scalar.dtype)


def fits(scalar: int, dtype: DType) -> bool:
    return scalar in _RANGES.get(dtype, _FLOAT_RANGE)


def check_scalar(name: str, scalar: Scalar, dtype: DType) -> None:
    """That a scalar can become this dtype, as it would in NumPy."""
    if isinstance(scalar, complex):
        check_cast(name, dtypes.complex128, dtype)
    elif isinstance(scalar, SymInt):
        if dtype in _RANGES and dtype.itemsize < 8:  # no size is beyond the wider ones
            within = (scalar >= _RANGES[dtype].start) & (scalar < _RANGES[dtype].stop)
            require(within, lambda: f"{name} is {show(scalar)}, which does not fit {NAMES[dtype]}")
    elif isinstance(scalar, int) or dtype in _RANGES:
        is_finite = isinstance(scalar, int) or abs(scalar) < float("inf")
        if not (is_finite and fits(int(scalar), dtype)):
            raise InvalidArgumentError(f"{name} is {show(scalar)}, which does not fit {NAMES[dtype]}")


def check_cast(name: str, own: DType, asked: DType) -> None:
    if own in dtypes.COMPLEXES and asked not in dtypes.COMPLEXES and asked != dtypes.bool_:
        raise DTypeError(f"dtype {NAMES[asked]} would drop the imaginary parts of {name}, which is {NAMES[own]}")


def is_same_kind_or_lower(own: DType, asked: DType) -> bool:
    return _LEVELS[own] <= _LEVELS[asked]
