"""Convert one column of pandas, Polars or Arrow to a NumPy array. As in pandas, both null and NaN are missing."""

import importlib
import sys
from typing import Any, NoReturn

import numpy as np

from tensord.spec import dtypes, exact, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import DTypeError


def read_series(column: Any, *, allow_nested: bool = True) -> Array:
    """Return the column as an array of the same dtype. With `allow_nested`, fixed-size lists become further dims."""
    dtype = getattr(column, "dtype", None)
    is_numpy_backed = isinstance(dtype, np.dtype) and dtype.kind in "biufc"
    array = np.asarray(column) if is_numpy_backed else _read_with_nulls(_as_series(column), allow_nested)

    data, mask = missing.split(array)
    if dtypes.is_inexact(dtypes.native(data.dtype)) and (nans := np.isnan(data)).any():
        mask = nans if mask is None else mask | nans
    return missing.join(data, mask)


def _as_series(column: Any) -> Any:
    """Return the column as a native series that Narwhals can wrap, with any dictionary or run encoding undone."""
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if pandas and isinstance(column, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        if not isinstance(column.dtype, pandas.ArrowDtype):
            column = pandas.Series(column, dtype=column.dtype, copy=False)
            if isinstance(column.dtype, pandas.CategoricalDtype):
                return _decode_categories(column, pandas)
            return column
        column = getattr(column, "array", column).__arrow_array__()

    if arrow and isinstance(column, arrow.Array | arrow.ChunkedArray):
        column = arrow.chunked_array([column]) if isinstance(column, arrow.Array) else column
        if arrow.types.is_run_end_encoded(column.type):
            column = importlib.import_module("pyarrow.compute").run_end_decode(column)
        if arrow.types.is_dictionary(column.type):
            if column.type.ordered:
                _raise_unsupported("ordered categories")
            column = column.cast(column.type.value_type)
    return column


def _decode_categories(column: Any, pandas: Any) -> Any:
    categories = column.dtype.categories
    if column.dtype.ordered and not categories.is_monotonic_increasing:
        _raise_unsupported("ordered categories")  # Their numbers would compare in another order.
    if categories.dtype.kind not in "biuf":
        _raise_unsupported(f"categories of {categories.dtype}")
    values = pandas.array(categories.to_numpy()).take(column.cat.codes.to_numpy(), allow_fill=True)
    return pandas.Series(values, copy=False)


def _read_with_nulls(column: Any, allow_nested: bool) -> Array:
    """Read a series that may have nulls. Among integers they are dropped first, or NumPy would make floats."""
    import narwhals as nw

    series = nw.from_native(column, series_only=True)
    if series.dtype.is_float():
        return np.asarray(series.to_numpy())  # A null becomes NaN, which is missing too.

    mask = series.is_null().to_numpy().astype(bool, copy=False)
    has_nulls = bool(mask.any())
    present = series.drop_nulls() if has_nulls else series

    dtype, is_pandas = series.dtype, series.implementation.is_pandas()
    if isinstance(dtype, nw.Array) and allow_nested:
        values = _read_fixed_size_lists(present.to_native(), dtype.shape)
    elif dtype in (nw.Int128, nw.UInt128):
        values = exact.from_numbers(present.to_list())
    elif dtype.is_integer() or dtype == nw.Boolean:
        values = present.to_numpy()
    elif dtype == nw.Object or (is_pandas and (dtype == nw.Unknown or column.dtype == object)):
        values = _read_objects(present.to_numpy())
    elif dtype == nw.Unknown and not len(present):  # The Null dtype of Polars and Arrow
        values = np.empty(0)
    else:
        _raise_unsupported(str(column.type if series.implementation.is_pyarrow() else column.dtype))
    return _insert_missing_rows(values, mask) if has_nulls else values


def _read_objects(values: Array) -> Array:
    if values.dtype.kind in "biufc":  # pandas has sparse columns, which Narwhals does not know.
        return values
    leaves = list(values)
    if others := [cls for cls in dict.fromkeys(map(type, leaves)) if not exact.is_number_type(cls)]:
        _raise_unsupported(others[0].__name__)
    return exact.from_numbers(leaves)


def _read_fixed_size_lists(column: Any, shape: tuple[int, ...]) -> Array:
    if hasattr(column, "combine_chunks"):
        flat = column.combine_chunks().flatten()
        shape = (column.type.list_size,)
    else:
        flat = column.reshape((-1,))
    values = read_series(flat)
    return missing.rearrange(lambda part: part.reshape(len(column), *shape, *values.shape[1:]), values)


def _insert_missing_rows(values: Array, is_null: Array) -> Array:
    present, inner_mask = missing.split(values)
    shape = (len(is_null), *present.shape[1:])
    data = np.full(shape, np.nan if dtypes.is_inexact(present.dtype) else 0, present.dtype)
    mask = np.ones(shape, bool)
    data[~is_null], mask[~is_null] = present, False if inner_mask is None else inner_mask
    return missing.join(data, mask)


def _raise_unsupported(description: str) -> NoReturn:
    raise DTypeError(
        f"it holds {description}, but a tensor holds booleans, integers or floating-point numbers; "
        "leave the column out, or convert it first"
    )
