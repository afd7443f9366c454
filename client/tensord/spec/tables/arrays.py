"""Convert between Arrow arrays, NumPy arrays and lists of strings.

pyarrow's own conversions import pandas if it is installed, which takes longer than parsing a million rows. These work
on the buffers. For the same reason, a compute function is given `scalar(text)` and never a Python value.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord.spec.dtypes import Array

ArrowArray: TypeAlias = Any  # pyarrow has no type annotations
TEXT = pa.large_string()


def _bitmap(flags: Array) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def from_numpy(values: Array, mask: Array | None = None) -> ArrowArray:
    """Return a 1-d array of numbers or booleans as an Arrow array, which is null where `mask` is true."""
    data = _bitmap(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    validity = None if mask is None else _bitmap(~mask)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def to_numpy(array: ArrowArray, dtype: Any) -> Array:
    """Return the values as a read-only array of `dtype`. Those of nulls are arbitrary."""
    if not len(array):
        return np.zeros(0, dtype)
    if dtype is bool:
        bits = np.unpackbits(np.frombuffer(array.buffers()[1], np.uint8), bitorder="little")
        return bits[array.offset : array.offset + len(array)].view(bool)
    array = array.cast(pa.from_numpy_dtype(dtype))
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def text_from_bytes(offsets: Array, data: Array | bytes) -> ArrowArray:
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def text_bytes(texts: ArrowArray) -> tuple[Array, Array]:
    """Return the offset of each string, followed by the end of the last, and the bytes that they are offsets into."""
    if not len(texts):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, texts.offset + len(texts) + 1)[texts.offset :]
    used = np.frombuffer(data or b"", np.uint8, offsets[-1])[offsets[0] :]
    return (offsets - offsets[0] if offsets[0] else offsets), used


def from_strings(strings: Sequence[str]) -> ArrowArray:
    encoded = [string.encode(errors="backslashreplace") for string in strings]
    return text_from_bytes(np.cumsum([0, *map(len, encoded)], dtype=np.int64), b"".join(encoded))


def scalar(text: str) -> Any:
    return from_strings([text])[0]


def empty_strings(count: int) -> ArrowArray:
    return text_from_bytes(np.zeros(count + 1, np.int64), b"")


def lengths(texts: ArrowArray) -> Array:
    """Return the number of bytes in each string."""
    return np.diff(text_bytes(texts)[0])


def contains(texts: ArrowArray, characters: bytes) -> bool:
    """Return whether any string has one of these ASCII characters."""
    data = text_bytes(texts)[1].tobytes()
    return any(character in data for character in characters)


def matches(texts: ArrowArray, pattern: str) -> Array:
    """Return which strings contain a match of an RE2 pattern."""
    return to_numpy(pc.match_substring_regex(texts, pattern), bool)


def take(array: ArrowArray, rows: Array) -> ArrowArray:
    return array.take(from_numpy(rows))


def keep(array: ArrowArray, is_kept: Array) -> ArrowArray:
    return array if is_kept.all() else array.filter(from_numpy(is_kept))


def single_chunk(column: Any) -> ArrowArray:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def trim(texts: ArrowArray) -> ArrowArray:
    """Return the strings without the whitespace around them."""
    data = text_bytes(texts)[1]
    has_spaces = data.view(np.int8).min(initial=127) <= ord(" ")  # A byte that is not ASCII is negative.
    return pc.utf8_trim_whitespace(texts) if has_spaces else texts


@contextlib.contextmanager
def releasing_memory() -> Iterator[None]:
    """Return the block's freed memory to the system afterwards. Arrow's allocator would keep it, uncounted."""
    try:
        yield
    finally:
        pa.default_memory_pool().release_unused()
