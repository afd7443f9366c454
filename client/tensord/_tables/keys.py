"""Turn a column of group labels, such as strings, categories or dates, into the integer keys that `by` takes."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord._tables.frames import columns_of, is_frame, is_missing_scalar, to_native
from tensord._tables.series import read_series
from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import DTypeError, InvalidArgumentError

_MISSING = -1  # the code of a missing label, as in `pandas.factorize`


def group_keys(column: Any) -> Array:
    """Return an int64 code for each label, masked only if a label is missing. Equal labels get equal codes.

    The rows of a data frame or a MultiIndex are labels too, and one is missing if any of its parts is. The codes mean
    nothing outside this column.
    """
    codes = _codes(column).astype(np.int64, copy=False)
    mask = codes == _MISSING
    return missing.join(np.where(mask, 0, codes), mask) if mask.any() else codes


def _codes(column: Any) -> Array:
    column, library = to_native(column)
    if library == "pandas" and isinstance(column, sys.modules["pandas"].MultiIndex):
        return _combine(column.codes)
    if library is not None and is_frame(column):
        return _combine([_codes(part) for _, part in columns_of(column, library)])
    if library is not None:
        return {"pandas": _pandas_codes, "polars": _polars_codes, "pyarrow": _arrow_codes}[library](column)
    return _array_codes(column) if isinstance(column, np.ndarray) else _object_codes(column)


def _combine(parts: Sequence[Array]) -> Array:
    """Return one code for each row of several columns of codes."""
    if not len(parts):
        raise InvalidArgumentError("the data frame has no columns; give one or more columns of labels")
    codes, *others = (part.astype(np.int64) for part in parts)
    for part in others:
        pairs = codes * (part.max(initial=0) + 1) + part
        codes = _array_codes(missing.join(pairs, (codes == _MISSING) | (part == _MISSING)))
    return codes


def _pandas_codes(column: Any) -> Array:
    pandas = sys.modules["pandas"]
    if isinstance(column.dtype, pandas.ArrowDtype):
        return _arrow_codes(getattr(column, "array", column).__arrow_array__())
    try:
        return np.asarray(pandas.factorize(column)[0])
    except TypeError as error:
        raise _not_labels(error) from None


def _polars_codes(column: Any) -> Array:
    polars = sys.modules["polars"]
    if column.dtype.is_nested():
        raise _not_labels(f"it holds {column.dtype}")
    if column.dtype in (polars.Object, polars.Null):
        return _object_codes(column.to_list())
    if column.dtype.is_float():
        column = column.fill_nan(None)

    column = column.to_physical()  # Categories, dates and decimals are stored as integers.
    labels = column.drop_nulls().unique()
    if labels.is_empty():
        return np.full(len(column), _MISSING)
    codes = column.replace_strict(labels, polars.int_range(len(labels), eager=True), default=_MISSING)
    return np.asarray(codes.to_numpy())


def _arrow_codes(column: Any) -> Array:
    arrow, compute = sys.modules["pyarrow"], importlib.import_module("pyarrow.compute")
    column = arrow.chunked_array([column]) if isinstance(column, arrow.Array) else column
    if arrow.types.is_run_end_encoded(column.type):
        return _arrow_codes(compute.run_end_decode(column))
    if isinstance(column.type, arrow.BaseExtensionType):
        return _arrow_codes(arrow.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type))
    if arrow.types.is_dictionary(column.type):
        return _dictionary_codes(column, arrow)
    if arrow.types.is_nested(column.type):
        raise _not_labels(f"it holds {column.type}")
    if arrow.types.is_floating(column.type) or arrow.types.is_null(column.type):
        return _array_codes(read_series(column))  # To Arrow, NaN is a label, and -0.0 is not 0.0.

    # The encoded chunks share one dictionary.
    return _concatenate([_indices(chunk) for chunk in column.dictionary_encode().chunks])


def _dictionary_codes(column: Any, arrow: Any) -> Array:
    """Number the entries of all chunks' dictionaries together, since these may differ, repeat an entry or hold null."""
    entries = _arrow_codes(arrow.chunked_array([chunk.dictionary for chunk in column.chunks], column.type.value_type))
    parts, start = [], 0
    for chunk in column.chunks:
        stop = start + len(chunk.dictionary)
        parts.append(np.append(entries[start:stop], _MISSING)[_indices(chunk)])  # The index -1 reads the last entry.
        start = stop
    return _concatenate(parts)


def _indices(chunk: Any) -> Array:
    return np.asarray(chunk.indices.cast("int64").fill_null(_MISSING))


def _concatenate(parts: list[Array]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *parts])


def _array_codes(array: Array) -> Array:
    if array.ndim != 1:
        raise InvalidArgumentError(f"it has shape {array.shape}, but should be one column of labels")
    data, mask = missing.split(array)
    if data.dtype.kind in "OSTU":  # Hashing text is several times as fast as sorting it.
        codes = _object_codes(data.tolist())
    else:
        codes = np.unique(data.astype(np.int64) if data.dtype.kind in "mM" else data, return_inverse=True)[1]
        codes[data != data] = _MISSING  # NaN and NaT
    return codes if mask is None else np.where(mask, _MISSING, codes)


def _object_codes(labels: Sequence[Any]) -> Array:
    try:
        distinct = dict.fromkeys(labels)
    except TypeError as error:
        raise _not_labels(error) from None
    codes = {label: _MISSING if _is_missing(label) else code for code, label in enumerate(distinct)}
    return np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels))


def _is_missing(label: Any) -> bool:
    return is_missing_scalar(label) or bool(label != label)  # NaN and NaT differ from themselves.


def _not_labels(reason: object) -> DTypeError:
    return DTypeError(
        f"a group's label is a string, a category, a date, a boolean or a number ({reason}); "
        "to group by several columns, pass them as a data frame"
    )
