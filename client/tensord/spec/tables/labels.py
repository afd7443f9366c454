"""The columns that are not scanned, which pass from the input to the output as text or with their types."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord.spec.dtypes import Array
from tensord.spec.errors import MalformedDataError
from tensord.spec.tables import arrays, numbers
from tensord.spec.tables.arrays import TEXT, ArrowArray

DATE_TYPES = (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.int64())
_MISSING_MARKERS = arrays.from_strings(sorted(numbers.MISSING))
_TRIAL_ROWS = 100  # A cast that fails is slow, so it is first tried on a few rows.


class Labels(Sequence[str]):
    """An Arrow array that reads as a sequence of strings, in which a null is empty.

    If it holds text, a format with types stores it as the first of `types` that can hold every cell.
    """

    def __init__(self, values: ArrowArray, types: Sequence[Any] = ()) -> None:
        self.values, self._types = values, types

    @cached_property
    def texts(self) -> ArrowArray:
        return _to_text(self._simplified)

    @cached_property
    def typed(self) -> ArrowArray:
        if self._types:
            present = pc.if_else(arrays.from_numpy(are_missing(self.values)), pa.nulls(1, TEXT)[0], self.values)
            for candidate in self._types:
                with contextlib.suppress(pa.ArrowInvalid):
                    present[:_TRIAL_ROWS].cast(candidate)
                    return present.cast(candidate)
        return self.values

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[str]:
        yield from self.texts.to_pylist()

    @overload
    def __getitem__(self, key: int) -> str: ...
    @overload
    def __getitem__(self, key: slice) -> list[str]: ...
    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return self.take(np.arange(*key.indices(len(self))))
        return self.take(np.array([range(len(self))[key]]))[0]

    def take(self, rows: Array) -> list[str]:
        """Return the text of some rows, without converting the others."""
        strings: list[str] = _to_text(arrays.take(self._simplified, rows)).to_pylist() if len(rows) else []
        return strings

    @cached_property
    def _simplified(self) -> ArrowArray:
        return _coarsest(self.values)


def are_missing(texts: ArrowArray) -> Array:
    """Return which cells are empty or have a marker of a missing value."""
    return arrays.to_numpy(pc.is_in(pc.ascii_lower(texts), _MISSING_MARKERS), bool)


def _to_text(values: ArrowArray) -> ArrowArray:
    """Return any Arrow array as text without nulls. Dates and times are in ISO 8601, and nested values in JSON."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        texts = Labels(values.dictionary).texts.take(values.indices)
    elif pa.types.is_floating(kind):
        texts = format_floats(values.cast(pa.float32()) if kind == pa.float16() else values)
    elif pa.types.is_duration(kind):
        texts = pc.binary_join_element_wise(values.cast(TEXT), arrays.scalar(kind.unit), arrays.scalar(" "))
    else:
        texts = _cast_to_text(values)
    return texts.fill_null(arrays.scalar("")) if texts.null_count else texts


def format_floats(values: ArrowArray) -> ArrowArray:
    """Return float32 or float64 numbers with the fewest digits that identify them. Whole numbers end in `.0`."""
    floats = arrays.to_numpy(values, np.float32 if values.type == pa.float32() else np.float64)
    texts = values.cast(TEXT)
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(floats)
        is_whole = (magnitudes < 1e10) & (floats == np.trunc(floats))
    if is_whole.any():
        suffixes = pc.if_else(arrays.from_numpy(is_whole), arrays.scalar(".0"), arrays.scalar(""))
        texts = pc.binary_join_element_wise(texts, suffixes, arrays.scalar(""))

    # Arrow writes an exponent from 1e10 on, where amounts of money should still be written out.
    is_respelled = ((magnitudes >= 1e10) & (magnitudes < 1e16)) | ~np.isfinite(floats)
    if values.null_count:
        is_respelled &= arrays.to_numpy(values.is_valid(), bool)
    if is_respelled.any():
        respelled = arrays.from_strings([numbers.spell(number) for number in floats[is_respelled].tolist()])
        texts = pc.replace_with_mask(texts, arrays.from_numpy(is_respelled), respelled)
    return texts


def _coarsest(values: ArrowArray) -> ArrowArray:
    """Return timestamps or times in the coarsest unit that loses nothing, which is days if they are all at midnight."""
    kind = values.type
    if pa.types.is_time(kind):
        candidates = [pa.time32("s"), pa.time32("ms")]
    elif pa.types.is_timestamp(kind):
        candidates = [pa.timestamp(unit, kind.tz) for unit in ("s", "ms", "us")]
    else:
        return values
    for candidate in candidates:
        with contextlib.suppress(pa.ArrowInvalid):
            values[:_TRIAL_ROWS].cast(candidate)
            values = values.cast(candidate)
            break
    if values.type == pa.timestamp("s") and not (arrays.to_numpy(values.drop_null(), np.int64) % 86_400).any():
        return values.cast(pa.date32())
    return values


def _cast_to_text(values: ArrowArray) -> ArrowArray:
    try:
        return values.cast(TEXT)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        if pa.types.is_timestamp(values.type):
            raise MalformedDataError(f"cannot read times of type {values.type}: {error}") from None
    try:
        return arrays.from_strings([_describe(value) for value in values.to_pylist()])
    except (ValueError, OverflowError, KeyError) as error:
        raise MalformedDataError(f"cannot write values of type {values.type} as text: {error}") from None


def _describe(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_describe)
    if isinstance(value, bytes):
        return value.hex()
    return "" if value is None else str(value)
