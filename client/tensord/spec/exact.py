"""Choose one dtype for numbers of several types, and raise an error if an integer would not keep its value."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, show

FLOAT64_INTEGERS = 2**53  # float64 holds every integer up to this one.


def is_number_type(cls: type) -> bool:
    """Return whether this is a Python or NumPy number type. timedelta64 is not, though it subclasses `np.integer`."""
    is_number = issubclass(cls, int | float | complex | np.number | np.bool_ | dtypes.bfloat16.type)
    return is_number and not issubclass(cls, np.timedelta64)


def from_numbers(numbers: Sequence[Any]) -> Array:
    """Return Python and NumPy numbers as a 1-d array of bool, int64, uint64, float64 or complex128."""
    types = set(map(type, numbers))
    if types and types <= {bool, np.bool_}:
        return np.array(numbers, bool)

    integer_types = {cls for cls in types if issubclass(cls, int | np.integer | np.bool_)}
    if types and types == integer_types:
        integers = list(map(int, numbers))
        for dtype in (np.int64, np.uint64):
            with contextlib.suppress(OverflowError):
                return np.array(integers, dtype)
        raise InvalidArgumentError(f"the integer {show(max(integers, key=abs))} does not fit int64")

    is_complex = any(issubclass(cls, complex | np.complexfloating) for cls in types)
    common = dtypes.complex128 if is_complex else dtypes.float64
    for integer in (int(number) for number in numbers if type(number) in integer_types):
        try:
            if float(integer) != integer:
                _raise_rounding_error(integer, common)
        except OverflowError:
            raise InvalidArgumentError(f"the integer {show(integer)} does not fit float64") from None
    return np.array(numbers, common)


def common_dtype(arrays: Sequence[Array]) -> DType:
    """Return NumPy's common dtype of the arrays, except that integers always stay integers."""
    array_dtypes = {dtypes.native(array.dtype) for array in arrays}
    common = np.result_type(*array_dtypes) if array_dtypes else dtypes.float64
    if not array_dtypes or any(map(dtypes.is_inexact, array_dtypes)) or not dtypes.is_inexact(common):
        return common
    fits_int64 = all(_first_out_of_range(array, dtypes.int64) is None for array in arrays)
    return dtypes.int64 if fits_int64 else dtypes.uint64


def require_exact(array: Array, dtype: DType) -> None:
    """Raise an error if a cast to a floating `dtype` would round one of the array's integers."""
    if (integer := first_rounded(array, dtype)) is not None:
        _raise_rounding_error(integer, dtype)


def require_in_range(array: Array, dtype: DType) -> None:
    """Raise an error if a cast to an integer `dtype` would wrap one of the array's numbers around."""
    if (number := _first_out_of_range(array, dtype)) is not None:
        raise DTypeError(f"the number {show(number)} does not fit {NAMES[dtype]}")


def first_rounded(array: Array, dtype: DType) -> int | None:
    """Return the first integer in the array that a floating `dtype` cannot hold exactly, or None."""
    if array.dtype.kind not in "iu" or not dtypes.is_inexact(dtype):
        return None
    data = _unmasked_values(array)
    with np.errstate(all="ignore"):
        rounded = data.astype(dtypes.real_of(dtype)).astype(np.float64, copy=False)
        # An integer near the dtype's maximum rounds up to a float whose cast back is undefined.
        differs = (rounded >= float(np.iinfo(data.dtype).max + 1)) | (rounded.astype(data.dtype) != data)
    return int(data.flat[differs.argmax()]) if differs.any() else None


def _first_out_of_range(array: Array, dtype: DType) -> int | float | None:
    if dtype.kind not in "iu" or array.dtype.kind not in "iuf" or np.can_cast(array.dtype, dtype):
        return None
    data, limits = _unmasked_values(array), np.iinfo(dtype)
    extremes = (data.min().item(), data.max().item()) if data.size else ()
    return next((number for number in extremes if not limits.min - 1 < number < limits.max + 1), None)


def _unmasked_values(array: Array) -> Array:
    data, mask = missing.split(array)
    return data if mask is None else data[~mask]


def _raise_rounding_error(integer: int, dtype: DType) -> NoReturn:
    raise DTypeError(
        f"the integer {show(integer)} would be rounded, since the other numbers make the tensor {NAMES[dtype]}; "
        f"put the integers in a tensor of their own, or accept the rounding with dtype={NAMES[dtype]!r}"
    )
