"""Read Parquet and Arrow IPC, whose columns have types."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord.spec.errors import MalformedDataError, TensordError
from tensord.spec.tables import arrays
from tensord.spec.tables.arrays import ArrowArray
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.options import COLUMN_BYTES, Budget, check_width
from tensord.spec.tables.readers import ipc_sizes
from tensord.spec.tables.readers.decoded_sizes import CELL_BYTES, decoded_size, least_row_size

_EXTENSION_ERRORS = (KeyError, TypeError, AssertionError)  # pandas raises these for damaged metadata of its types.
_MIN_BATCH_ROWS, _BATCH_ROWS = 1 << 8, 1 << 14
# The memory that reading takes, from the bytes to the tensor.
_COPIES, _ROW_BYTES = 5, 96
# For each frequency of a pandas period, a NumPy unit and the number of those in one period.
_PERIODS = {"Y-DEC": ("Y", 1), "A-DEC": ("Y", 1), "Q-DEC": ("M", 3), "M": ("M", 1), "D": ("D", 1), "h": ("h", 1)}


def read_parquet(data: bytes | memoryview, budget: Budget) -> Cells:
    import pyarrow.parquet as pq  # It is slow to import.

    with _reading("Parquet"):
        file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=True)
        metadata, schema = file.metadata, file.schema_arrow
        check_width(metadata.num_columns)
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        budget.check_inflated_size(pages_size := sum(max(group.total_byte_size, 0) for group in groups))
        budget.reserve(pages_size)

        # pyarrow ends the process if it is asked for damaged metadata of a column, but raises an error if it finds the
        # damage while it prepares to read. A batch of no rows prepares and decodes nothing; one row could be huge.
        next(file.reader.iter_batches(0, range(len(groups)), use_threads=False), None)
        size, dictionary_columns, prefixed_size = _measure_parquet(metadata.schema, groups)
        row_count = sum(max(group.num_rows, 0) for group in groups)
        size = max(size, row_count * sum(map(least_row_size, schema.types)))
        budget.check_inflated_size(size)
        budget.reserve(max(size - pages_size, 0))

        # A string that is stored once and used in many rows is not copied until its total size is known. pyarrow
        # cannot join the nested dictionaries of two row groups, so no batch spans two.
        file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=sorted(dictionary_columns))
        # A string that shares a prefix with the one above is always copied, and may be as long as its whole chunk.
        rows = min(max(budget.max_inflated_size // max(prefixed_size, 1), _MIN_BATCH_ROWS), _BATCH_ROWS)
        spans = [[i] for i in range(len(groups))] if dictionary_columns - set(schema.names) else [None]
        batches = (batch for span in spans for batch in file.iter_batches(rows, span, use_threads=False))
        return _to_cells(schema, batches, budget)


def read_ipc(data: bytes | memoryview, budget: Budget) -> Cells:
    """Read Arrow's file format or its stream format. Both are saved with the suffix .arrow."""
    with _reading("Arrow IPC"):
        size = ipc_sizes.inflated_size(memoryview(data))
        budget.check_inflated_size(size)
        budget.reserve(size + len(data))

        buffer = pa.py_buffer(bytes(data))  # The arrays are views of it, and a request's own buffer may be reused.
        if ipc_sizes.is_file(data):
            file = pa.ipc.open_file(buffer)
            return _to_cells(file.schema, map(file.get_batch, range(file.num_record_batches)), budget)
        stream = pa.ipc.open_stream(buffer)
        return _to_cells(stream.schema, stream, budget)


@contextlib.contextmanager
def _reading(format: str) -> Iterator[None]:
    try:
        yield
    except (TensordError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, IndexError, OverflowError, *_EXTENSION_ERRORS) as error:
        raise MalformedDataError(f"not a valid {format} file: {' '.join(str(error).split())[:200]}") from None


def _measure_parquet(schema: Any, groups: list[Any]) -> tuple[int, set[str], int]:
    """Return the decoded size that the footer gives, the strings that have a dictionary, and the most bytes that a row
    group has in strings with shared prefixes.
    """
    size, dictionary_columns, delta_columns, prefixed_sizes = 0, set(), set(), [0]
    widths = [max(schema.column(j).length or 0, CELL_BYTES) for j in range(len(schema))]
    for group in groups:
        prefixed_sizes.append(0)
        for chunk, width in zip(map(group.column, range(group.num_columns)), widths, strict=True):
            size += max(chunk.total_uncompressed_size, width * max(chunk.num_values, group.num_rows, 0))
            if chunk.physical_type == "BYTE_ARRAY" and any("DICTIONARY" in name for name in chunk.encodings):
                dictionary_columns.add(chunk.path_in_schema)
            if any("DELTA" in name for name in chunk.encodings):  # pyarrow cannot read these as a dictionary.
                delta_columns.add(chunk.path_in_schema)
                if "DELTA_BYTE_ARRAY" in chunk.encodings or chunk.path_in_schema in dictionary_columns:
                    prefixed_sizes[-1] += max(chunk.total_uncompressed_size, 0)
    return size, dictionary_columns - delta_columns, max(prefixed_sizes)


def _to_cells(schema: Any, batches: Iterable[Any], budget: Budget) -> Cells:
    check_width(len(schema))
    budget.reserve(COLUMN_BYTES * len(schema))
    types = [_plain_type(field.type) for field in schema]
    chunks: list[list[ArrowArray]] = [[] for _ in schema]
    total, row_count = 0, 0
    for batch in batches:
        budget.check_inflated_size(total + CELL_BYTES * batch.num_rows * max(len(schema), 1))
        batch.validate()
        size = sum(decoded_size(array, budget) for array in batch.columns)
        budget.check_inflated_size(total := total + size)
        batch.validate(full=True)  # This reads a string once for each view of it, so the size is checked first.
        budget.reserve(_COPIES * size + _ROW_BYTES * batch.num_rows)
        for column, array, kind in zip(chunks, batch.columns, types, strict=True):
            column.append(_convert(array, kind))
        row_count += batch.num_rows

    names, index = list(schema.names), _pandas_index(schema)
    if not row_count:
        return Cells(names, [], np.zeros(0, np.int64))
    columns = [_from_periods(field, _concatenate(column)) for field, column in zip(schema, chunks, strict=True)]
    chunks.clear()
    for entry in index:
        if isinstance(entry, dict) and (labels := _named_range(entry, row_count)) is not None:
            names, columns = [*names, entry["name"]], [*columns, labels]
    index_names = [entry.get("name") if isinstance(entry, dict) else entry for entry in index]

    order = sorted(range(len(names)), key=lambda j: names[j] not in index_names)  # pandas stores its index last.
    left_out = {k: "the index" for k, j in enumerate(order) if names[j] in index_names}
    left_out |= {k: "periods" for k, j in enumerate(order) if j < len(schema) and _frequency(schema[j]) is not None}
    names = ["" if names[j].startswith("__index_level_") else names[j] for j in order]
    columns = [columns[j] for j in order]
    return Cells(
        names,
        columns,
        np.arange(1, row_count + 1),
        row_unit="record",
        has_schema=True,
        has_nulls=True,
        left_out=left_out,
    )


def _plain_type(kind: Any) -> Any:
    """Return the type in which a column is kept, which is one that pyarrow's functions support."""
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    if pa.types.is_run_end_encoded(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _plain_type(kind.value_type), kind.ordered)
    if pa.types.is_timestamp(kind):
        return pa.timestamp(kind.unit, kind.tz)  # This fails now if the name of the zone is not UTF-8.
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        return arrays.TEXT
    return pa.large_binary() if pa.types.is_binary(kind) or pa.types.is_binary_view(kind) else kind


def _convert(array: ArrowArray, kind: Any) -> ArrowArray:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    if pa.types.is_dictionary(array.type) and not pa.types.is_dictionary(kind):
        array = array.dictionary_decode()
    try:
        return array.cast(kind)
    except pa.ArrowNotImplementedError:  # pyarrow has no cast from a dictionary that is nested in views.
        return pa.array(array.to_pylist(), kind)


def _concatenate(chunks: list[ArrowArray]) -> ArrowArray:
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def _json_object(text: bytes | None) -> dict[str, Any]:
    """Parse a file's metadata. It is only advice, so what cannot be parsed is ignored."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text or b"{}"), dict):
            return document
    return {}


def _pandas_index(schema: Any) -> list[Any]:
    """Return the levels of a pandas index. Each is a column's name, or the description of a range."""
    levels = _json_object((schema.metadata or {}).get(b"pandas")).get("index_columns")
    return levels[:64] if isinstance(levels, list) else []


def _named_range(entry: dict[str, Any], count: int) -> ArrowArray | None:
    """Return the values of a `RangeIndex` that has a name, such as consecutive years."""
    start, step = entry.get("start"), entry.get("step")
    if isinstance(entry.get("name"), str) and isinstance(start, int) and isinstance(step, int):
        return arrays.from_numpy(start + step * np.arange(count))
    return None


def _frequency(field: Any) -> str | None:
    """Return the frequency of a column of pandas periods, which is stored as integers, or None for another column."""
    metadata = field.metadata or {}
    if getattr(field.type, "extension_name", None) == "pandas.period":  # pandas has registered its types.
        return str(field.type.freq)
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(_json_object(metadata.get(b"ARROW:extension:metadata")).get("freq"))
    return None


def _from_periods(field: Any, column: ArrowArray) -> ArrowArray:
    """Return a column of pandas periods as the times at which they start, and any other column unchanged."""
    if (frequency := _frequency(field)) not in _PERIODS or frequency is None:
        return column
    unit, count = _PERIODS[frequency]
    starts = (arrays.to_numpy(column, np.int64) * count).view(f"datetime64[{unit}]").astype("datetime64[s]")
    return arrays.from_numpy(starts.view(np.int64), arrays.to_numpy(column.is_null(), bool)).cast(pa.timestamp("s"))
