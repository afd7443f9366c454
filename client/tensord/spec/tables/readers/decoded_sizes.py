"""Find how large an Arrow array is once each row has its own copy of its value, without making those copies.

Dictionaries, runs, views and nulls take little space for any number of values, also inside a list or a struct.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord.spec.dtypes import Array
from tensord.spec.tables import arrays
from tensord.spec.tables.arrays import ArrowArray
from tensord.spec.tables.options import Budget

CELL_BYTES = 8  # Each value counts as at least one float64 against the limit, since it may become one.


def decoded_size(array: ArrowArray, budget: Budget) -> int:
    """Return the size of an array, whose values need not be valid. Raise an error if a part of it is past the limit."""
    return int(_row_sizes(array, budget).sum())


def least_row_size(kind: Any) -> int:
    """Return the size that the type alone gives a row. A null in place of a fixed-size list takes all its items."""
    if isinstance(kind, pa.BaseExtensionType):
        return least_row_size(kind.storage_type)
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * least_row_size(kind.value_type)
    if pa.types.is_struct(kind):
        return sum(least_row_size(field.type) for field in kind)
    return max(int(kind.byte_width), CELL_BYTES) if pa.types.is_fixed_size_binary(kind) else CELL_BYTES


def _row_sizes(array: ArrowArray, budget: Budget) -> Array:
    budget.check_inflated_size(CELL_BYTES * len(array))
    sizes = _measure(array, budget) if len(array) else np.zeros(0)
    budget.check_inflated_size(int(sizes.sum()))
    return sizes


def _measure(array: ArrowArray, budget: Budget) -> Any:
    """Return the size of each row as a float, which cannot wrap around."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _row_sizes(array.storage, budget)
    if pa.types.is_dictionary(kind):
        sizes, is_valid = np.full(len(array), float(CELL_BYTES)), arrays.to_numpy(array.indices.is_valid(), bool)
        sizes[is_valid] = _row_sizes(array.dictionary, budget)[arrays.to_numpy(array.indices.drop_null(), np.int64)]
        return sizes
    if pa.types.is_run_end_encoded(kind):
        ends = np.clip(arrays.to_numpy(array.run_ends, np.int64) - array.offset, 0, len(array))
        runs = np.diff(np.maximum.accumulate(ends), prepend=0)
        return np.repeat(_row_sizes(array.values, budget)[: len(runs)], runs)
    if pa.types.is_struct(kind):
        fields = (_row_sizes(array.field(j), budget) for j in range(kind.num_fields))
        return sum(fields, np.full(len(array), float(CELL_BYTES)))
    if pa.types.is_union(kind):  # Any row may point to the largest value.
        largest = (_row_sizes(array.field(j), budget).max(initial=0) for j in range(kind.num_fields))
        return np.broadcast_to(max(largest, default=0.0) + CELL_BYTES, len(array))
    if kind.num_fields:
        starts, ends = _list_bounds(array)
        totals = np.concatenate([[0], _row_sizes(array.values, budget).cumsum()])
        return CELL_BYTES + np.maximum(totals.take(ends, mode="clip") - totals.take(starts, mode="clip"), 0)

    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        views = np.frombuffer(array.buffers()[1], np.uint32, 4 * (array.offset + len(array)))
        lengths = views[4 * array.offset :: 4]  # A view starts with its length.
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        lengths = np.maximum(arrays.to_numpy(pc.binary_length(array), np.int64), 0)
    else:
        return np.broadcast_to(float(max(array.nbytes // len(array), CELL_BYTES)), len(array))
    return float(CELL_BYTES) + lengths * arrays.to_numpy(array.is_valid(), bool)


def _list_bounds(array: ArrowArray) -> tuple[Array, Array]:
    """Return where each row of lists or maps starts and ends in `array.values`."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        starts = (array.offset + np.arange(len(array))) * kind.list_size
        return starts, starts + kind.list_size
    offsets = arrays.to_numpy(array.offsets, np.int64)
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        return offsets, offsets + arrays.to_numpy(array.sizes, np.int64)
    return offsets[:-1], offsets[1:]
