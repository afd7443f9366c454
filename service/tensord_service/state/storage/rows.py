"""Check rows that are to be appended against the stored tensor, and convert them to its dtype."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensord.spec import dtypes, exact, missing
from tensord.spec.boxes import boxes
from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, error_prefix, show
from tensord.spec.sizes import check_limits
from tensord.spec.wire.raw import array_chunks
from tensord_service.state.storage.entries import Entry

_CONVERTED_ELEMENTS = 1 << 14  # at a time, so that the temporaries are too small to need a reservation


class AppendedRows(NamedTuple):
    """Rows to append. A conversion that changes a value is an error, except that `may_round` lets floats be rounded."""

    array: Array
    may_round: bool
    columns: tuple[str, ...] = ()  # the names that the stored tensor's columns must have, if it has any

    def check_columns(self, entry: Entry) -> None:
        if self.columns and entry.columns and self.columns != entry.columns:
            with _naming(entry):
                raise InvalidArgumentError(
                    "it has just been replaced by a table with other columns; send the rows again"
                )

    def check_shape(self, entry: Entry) -> None:
        with _naming(entry):
            _check_shape(self.array, entry)

    def mask_for(self, entry: Entry) -> Array | None:
        """Return the mask to store, or None if the stored tensor has no mask and no value is missing."""
        mask = missing.split(self.array)[1]
        if mask is None:
            return np.broadcast_to(False, self.array.shape) if entry.is_masked else None
        return mask if entry.is_masked or mask.any() else None

    def data_for(self, entry: Entry) -> Iterator[memoryview]:
        """Yield the bytes of the rows in the stored tensor's dtype."""
        data, mask = missing.split(self.array)
        if data.dtype == entry.dtype or not data.size:
            yield from array_chunks(data)
            return
        for box in boxes(data.shape, _CONVERTED_ELEMENTS):
            part = data[box.slices]
            if mask is not None:  # a value behind the mask need not fit
                part = np.where(mask[box.slices], np.zeros((), part.dtype), part)
            with _naming(entry):
                part = _convert(part, entry.dtype, self.may_round)
            yield from array_chunks(part)


def _naming(entry: Entry) -> error_prefix:
    return error_prefix(f"cannot append to {show(entry.name)}")


def _check_shape(rows: Array, entry: Entry) -> None:
    if not entry.shape:
        raise InvalidArgumentError("it has shape (), so it has no rows; store it with at least one dim")
    row_shape = entry.shape[1:]
    is_empty_list = rows.shape == (0,)
    if not is_empty_list and (not rows.ndim or rows.shape[1:] != row_shape):
        wanted = f"({', '.join(['N', *map(str, row_shape)])}{',' * (not row_shape)})"
        advice = "; put a single row in a list" if rows.shape == row_shape else ""
        raise InvalidArgumentError(f"it has shape {entry.shape}, so the rows need {wanted}, not {rows.shape}{advice}")
    check_limits((entry.shape[0] + len(rows), *row_shape))


def _convert(data: Array, dtype: DType, may_round: bool) -> Array:
    source = data.astype(np.float32) if data.dtype == dtypes.bfloat16 else data
    with np.errstate(all="ignore"):
        converted = _cast(source, dtype)
        restored = _cast(converted, source.dtype)
        is_changed = _differs(source.real, restored.real, may_round and dtypes.is_inexact(dtype))
        if source.dtype.kind == "c":
            is_changed |= _differs(source.imag, restored.imag, may_round and dtype.kind == "c")

    if is_changed.any():
        value = source.flat[is_changed.argmax()].item()
    elif (value := exact.first_rounded(source, dtype)) is None:  # a cast can wrap or saturate, and so can its inverse
        exact.require_in_range(source.real, dtype)
        return converted
    raise DTypeError(
        f"it is {NAMES[dtype]}, which cannot hold the {NAMES[dtypes.native(data.dtype)]} value {show(value)}; "
        f"cast the rows to {NAMES[dtype]} first, or store the tensor again in a wider dtype"
    )


def _differs(source: Array, restored: Array, may_round: bool) -> Array:
    """Return which real numbers a cast and its inverse have changed. A float that may be rounded must not overflow."""
    is_changed: Array = (restored != source) & ~(np.isnan(restored) & np.isnan(source))
    return is_changed & ~np.isfinite(restored) if may_round and source.dtype.kind == "f" else is_changed


def _cast(data: Array, dtype: DType) -> Array:
    return (data.real if data.dtype.kind == "c" != dtype.kind else data).astype(dtype)
