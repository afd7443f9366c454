"""Build the frames and series of pandas, Polars and Arrow from arrays.

This does not use Narwhals, which has no masks, rejects repeated column names, and does not keep pandas' labels.
"""

import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord._tables.frames import index_columns
from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array

_VALUE = "value"  # the name of a column that has one value for each row of a frame


class Builder(ABC):
    """Builds objects with the labels of `like`. `positions` are those of the columns that the values stand for."""

    library: str

    def __init__(self, like: Any) -> None:
        self.like = like
        self.module = importlib.import_module(self.library)

    @abstractmethod
    def item_shape(self) -> tuple[int, ...]:
        """Return the shape of an item of the series `like`, which is not empty if it holds fixed-size lists."""

    @abstractmethod
    def series(self, values: Array) -> Any:
        """Return the series `like` with other values."""

    @abstractmethod
    def frame(self, positions: Sequence[int], columns: Sequence[Array]) -> Any:
        """Return the frame `like` with other values in these columns."""

    @abstractmethod
    def summary(self, positions: Sequence[int], columns: Sequence[Array], *, is_square: bool) -> Any:
        """Return a frame of only these columns. It has one row, or one for each column."""

    @abstractmethod
    def by_row(self, values: Array, *, as_frame: bool = False) -> Any:
        """Return a series, or a frame of one column, with a value for each row of `like`."""

    def by_column(self, positions: Sequence[int], values: Array) -> Any:
        """Return a value for each of these columns. Without an index, that takes a frame of one row."""
        return self.summary(positions, [values[j : j + 1] for j in range(len(values))], is_square=False)


class PandasBuilder(Builder):
    library = "pandas"

    def item_shape(self) -> tuple[int, ...]:
        return _list_sizes(getattr(self.like.dtype, "pyarrow_dtype", None))

    def series(self, values: Array) -> Any:
        pandas, like = self.module, self.like
        array = self._array(values, [like.dtype])
        if isinstance(like, pandas.Series):
            return pandas.Series(array, like.index.copy(), name=like.name, copy=False)
        return pandas.Series(array, like.copy(), copy=False) if isinstance(like, pandas.Index) else pandas.array(array)

    def frame(self, positions: Sequence[int], columns: Sequence[Array]) -> Any:
        like, new = self.like, self._arrays(positions, columns)
        # A series keeps a column of objects as it is, whereas pandas would infer a dtype for an array.
        parts = [new[j] if j in new else like.iloc[:, j].reset_index(drop=True) for j in range(like.shape[1])]
        return self._frame(parts, like.index, like.columns)

    def summary(self, positions: Sequence[int], columns: Sequence[Array], *, is_square: bool) -> Any:
        names = self._names(positions)
        index = names if is_square else self.module.RangeIndex(1)
        return self._frame(list(self._arrays(positions, columns).values()), index, names)

    def by_row(self, values: Array, *, as_frame: bool = False) -> Any:
        series = self.module.Series(self._array(values, list(self.like.dtypes)), self.like.index.copy(), copy=False)
        return series.to_frame(_VALUE) if as_frame else series

    def by_column(self, positions: Sequence[int], values: Array) -> Any:
        array = self._array(values, list(self.like.dtypes.iloc[positions]))
        return self.module.Series(array, self._names(positions), copy=False)

    def _names(self, positions: Sequence[int]) -> Any:
        names = self.like.columns
        return names.copy() if len(positions) == len(names) else names[positions]

    def _frame(self, columns: Sequence[Any], index: Any, names: Any) -> Any:
        """Build the frame by position and label it afterwards, because labels may be repeated."""
        frame = self.module.DataFrame(dict(enumerate(columns)), self.module.RangeIndex(len(index)))
        frame.index, frame.columns = index.copy(), names.copy()
        return frame

    def _arrays(self, positions: Sequence[int], columns: Sequence[Array]) -> dict[int, Any]:
        sources = list(self.like.dtypes)
        return {j: self._array(column, [sources[j]]) for j, column in zip(positions, columns, strict=True)}

    def _array(self, values: Array, sources: Sequence[Any]) -> Any:
        """Return the values as an Arrow, nullable or NumPy array, following the dtypes of the columns they are from."""
        pandas, arrays = self.module, self.module.arrays
        data, mask = missing.split(values)
        kinds = {dtype.construct_array_type() for dtype in set(sources) if not isinstance(dtype, np.dtype)}
        is_nullable = not kinds.isdisjoint({arrays.IntegerArray, arrays.FloatingArray, arrays.BooleanArray})
        is_arrow = any(isinstance(dtype, pandas.ArrowDtype) for dtype in sources)

        if data.dtype.kind == "c" or (data.dtype.kind == "f" and not is_nullable and not is_arrow):
            return data if mask is None else np.where(mask, np.nan, data)
        mask = np.zeros(data.shape, bool) if mask is None else mask
        if data.dtype.kind == "f":
            mask = mask | np.isnan(data)  # pandas' own results have NA here, and `isna` would not find a NaN.

        if is_arrow:
            return arrays.ArrowExtensionArray(_arrow_array(missing.join(data, mask)))
        if data.dtype.kind == "f":  # pandas has no nullable float16.
            return arrays.FloatingArray(data.astype(np.promote_types(data.dtype, np.float32), copy=False), mask)
        if is_nullable or mask.any():
            return (arrays.BooleanArray if data.dtype.kind == "b" else arrays.IntegerArray)(data, mask)
        return data


class PolarsBuilder(Builder):
    library = "polars"

    def item_shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.like.dtype, "shape", ()))

    def series(self, values: Array) -> Any:
        return self._series(self.like.name, values)

    def frame(self, positions: Sequence[int], columns: Sequence[Array]) -> Any:
        return self.like.with_columns(self._columns(positions, columns))

    def summary(self, positions: Sequence[int], columns: Sequence[Array], *, is_square: bool) -> Any:
        # The constructor would rename a column whose name is empty, if it were given a list.
        return self.module.DataFrame({column.name: column for column in self._columns(positions, columns)})

    def by_row(self, values: Array, *, as_frame: bool = False) -> Any:
        series = self._series(_VALUE, values)
        return series.to_frame() if as_frame else series

    def _columns(self, positions: Sequence[int], columns: Sequence[Array]) -> list[Any]:
        names = self.like.columns
        return [self._series(names[j], column) for j, column in zip(positions, columns, strict=True)]

    def _series(self, name: str, values: Array) -> Any:
        data, mask = missing.split(values)
        series = self.module.Series(name, data.ravel())
        if mask is not None and mask.any():
            series = series.set(self.module.Series(mask.ravel()), None)
        return series.reshape(data.shape) if data.ndim > 1 else series


class ArrowBuilder(Builder):
    library = "pyarrow"

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._is_chunked = isinstance(like, self.module.Table | self.module.ChunkedArray)

    def item_shape(self) -> tuple[int, ...]:
        return _list_sizes(self.like.type)

    def series(self, values: Array) -> Any:
        array = _arrow_array(values)
        return self.module.chunked_array([array]) if self._is_chunked else array

    def frame(self, positions: Sequence[int], columns: Sequence[Array]) -> Any:
        if not positions:
            return self.like
        arrays, fields, replaced = self.like.columns, list(self.like.schema), {}
        for j, column in zip(self._places(positions), columns, strict=True):
            arrays[j] = _arrow_array(column)
            fields[j] = self.module.field(fields[j].name, arrays[j].type)
            replaced[fields[j].name] = dtypes.NAMES[column.dtype]
        return type(self.like).from_arrays(arrays, schema=self.module.schema(fields, self._metadata(replaced)))

    def summary(self, positions: Sequence[int], columns: Sequence[Array], *, is_square: bool) -> Any:
        names = self.like.schema.names
        arrays = [_arrow_array(column) for column in columns]
        return type(self.like).from_arrays(arrays, names=[names[j] for j in self._places(positions)])

    def by_row(self, values: Array, *, as_frame: bool = False) -> Any:
        return type(self.like).from_arrays([_arrow_array(values)], names=[_VALUE]) if as_frame else self.series(values)

    def _places(self, positions: Sequence[int]) -> list[int]:
        """Return where these columns are in the schema, which may also have columns for the index of a pandas frame."""
        index = index_columns(self.like)
        places = [j for j, name in enumerate(self.like.schema.names) if name not in index]
        return [places[position] for position in positions]

    def _metadata(self, replaced: dict[str, str]) -> Any:
        """Return the schema's metadata with the replaced columns' new dtypes, or `to_pandas` would restore the old."""
        metadata, description = self.like.schema.metadata, self.like.schema.pandas_metadata
        if description is None:
            return metadata
        for column in description["columns"]:
            if dtype := replaced.get(column.get("field_name", column["name"])):
                column.update(pandas_type=dtype, numpy_type=dtype, metadata=None)
        return {**metadata, b"pandas": json.dumps(description)}


BUILDERS: dict[str | None, type[Builder]] = {"pandas": PandasBuilder, "polars": PolarsBuilder, "pyarrow": ArrowBuilder}


def _list_sizes(arrow_type: Any) -> tuple[int, ...]:
    return (arrow_type.list_size, *_list_sizes(arrow_type.value_type)) if hasattr(arrow_type, "list_size") else ()


def _arrow_array(values: Array) -> Any:
    """Return the values as an Arrow array. Any dims after the first become fixed-size lists."""
    arrow = importlib.import_module("pyarrow")
    data, mask = missing.split(values)
    array = arrow.array(data.ravel(), mask=None if mask is None else mask.ravel())
    for size in reversed(data.shape[1:]):
        array = arrow.FixedSizeListArray.from_arrays(array, size)
    return array
