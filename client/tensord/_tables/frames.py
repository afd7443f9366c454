"""Convert a data frame or a series to one NumPy array, which is masked if any value is missing."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord._tables.series import read_series
from tensord.spec import dtypes, exact, missing
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError, error_prefix, show
from tensord.spec.promotion import check_cast

_CLASSES = {
    "pandas": {"DataFrame", "Series", "Index", "ExtensionArray"},
    "polars": {"DataFrame", "LazyFrame", "Series"},
    "pyarrow": {"Table", "RecordBatch", "Array", "ChunkedArray"},
    "narwhals": {"DataFrame", "Series"},
}


@functools.lru_cache(maxsize=256)
def library_of(cls: type) -> str | None:
    """Return the name of the library whose frame or series this class is, or None."""
    for base in cls.__mro__:
        library = str(base.__module__).partition(".")[0]
        if library == "pyarrow" and base.__name__ == "FixedShapeTensorArray":
            return None  # This is a tensor, and it is read through DLPack.
        if base.__name__ in _CLASSES.get(library, ()):
            return library
    return None


def is_frame_or_series(value: object) -> bool:
    cls: type = type(value)
    return library_of(cls) is not None


def is_missing_scalar(value: object) -> bool:
    """Return whether this is None or pandas' NA, which `Series.tolist` gives for a missing value."""
    return value is None or value is getattr(sys.modules.get("pandas"), "NA", None)


def to_native(value: Any) -> tuple[Any, str | None]:
    """Return a frame or a series without Narwhals' wrapper, and the name of its library."""
    cls: type = type(value)
    if cls.__name__ == "LazyFrame":
        raise DTypeError("a LazyFrame has no values yet; call its collect() first")
    library = library_of(cls)
    return to_native(value.to_native()) if library == "narwhals" else (value, library)


def is_frame(value: object) -> bool:
    """Return whether a frame or a series is a frame."""
    return hasattr(type(value), "columns")


def has_number_dtype(value: Any) -> bool:
    """Return whether a frame or a series is a series of numbers, and not of booleans, categories or objects."""
    value, library = to_native(value)
    if is_frame(value):
        return False
    if library == "pandas":
        return value.dtype.kind in "iufc"
    if library == "polars":
        return bool(value.dtype.is_integer() or value.dtype.is_float())
    types = sys.modules["pyarrow"].types
    return bool(types.is_integer(value.type) or types.is_floating(value.type))


def read_frame(value: Any, dtype: DType | None = None) -> Array:
    """Return a series as a 1-d array, or a frame as a (rows, columns) array. It may share the caller's memory.

    Without `dtype`, the result has a dtype that holds every value exactly. If there is none, this raises an error.
    """
    value, library = to_native(value)
    if library == "pandas" and isinstance(value, sys.modules["pandas"].MultiIndex):
        value = value.to_frame(index=False, allow_duplicates=True)

    if is_frame(value):
        if library == "pandas" and _is_one_array(value, dtype):
            return read_series(value.to_numpy())
        return _stack_columns(columns_of(value, library), len(value), dtype)

    name = getattr(value, "name", None)
    with error_prefix("the series" if name is None or str(name) == "" else _label(name)):
        array = read_series(value)
        return array if dtype is None else _cast(array, dtype)


def columns_of(value: Any, library: str | None) -> list[tuple[Any, Any]]:
    """Return a frame's names and columns. It avoids Narwhals, which rejects repeated names."""
    if library == "pandas":
        return list(value.items())
    if library == "polars":
        return [(column.name, column) for column in value.get_columns()]
    index = index_columns(value)
    return [(name, column) for name, column in zip(value.schema.names, value.columns, strict=True) if name not in index]


def column_names(value: object) -> list[str]:
    """Return the names of a frame's columns if they are distinct texts. For anything else, the list is empty."""
    if not (is_frame_or_series(value) and is_frame(to_native(value)[0])):
        return []
    names = [name for name, _ in columns_of(*to_native(value))]
    return names if all(isinstance(name, str) for name in names) and len(set(names)) == len(names) else []


def index_columns(table: Any) -> set[str]:
    """Return the names of the columns in which an Arrow table stores the index of a pandas frame."""
    return {name for name in (table.schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)}


def _is_one_array(frame: Any, dtype: DType | None) -> bool:
    """Return whether all columns of a pandas frame have one tensor dtype, which is `dtype` if that is given."""
    found = set(frame.dtypes) | ({dtype} if dtype is not None else set())
    return frame.shape[1] > 0 and len(found) == 1 and found <= dtypes.NAMES.keys()


def _stack_columns(columns: Sequence[tuple[Any, Any]], rows: int, dtype: DType | None) -> Array:
    arrays = []
    for name, column in columns:
        with error_prefix(_label(name)):
            arrays.append(read_series(column, allow_nested=False))

    # A column whose values are all missing is float64 by default, and must not turn the other columns into floats.
    deciding = [array for array in arrays if not (missing.is_masked(array) and np.ma.getmask(array).all())] or arrays
    common = exact.common_dtype(deciding) if dtype is None else dtype

    # Filling a row-major array column by column would pass over all its memory once for each column.
    data = np.empty((rows, len(arrays)), common, order="F")
    mask = np.zeros(data.shape, bool, order="F") if any(map(missing.is_masked, arrays)) else None
    for position, ((name, _), array) in enumerate(zip(columns, arrays, strict=True)):
        with error_prefix(_label(name)):
            if dtype is None:
                exact.require_exact(array, common)
            data[:, position], column_mask = missing.split(_cast(array, common))
        if mask is not None and column_mask is not None:
            mask[:, position] = column_mask
    return missing.join(data, mask)


def _cast(array: Array, dtype: DType) -> Array:
    data, mask = missing.split(array)
    check_cast("its values", dtypes.native(data.dtype), dtype)
    exact.require_in_range(array, dtype)
    with np.errstate(all="ignore"):
        return missing.join(data.astype(dtype, copy=False), mask)


def _label(name: object) -> str:
    return f"column {show(name if isinstance(name, str | int) else str(name))}"
