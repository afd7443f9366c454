"""Detect overflow in ops on a table's integers. tensord chose their dtype, so it is responsible for overflow.

Where an integer result could be large, the op runs twice: in int64, which is exact but wraps around, and in float64,
which is close but rounds. Comparing the two shows where int64 has wrapped, whatever the op's arguments and device.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np

from tensord.spec import dtypes, exact, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import NotAcceptableError, show
from tensord.spec.ops import OPS
from tensord.spec.tables.options import runs_along_rows

if TYPE_CHECKING:
    from tensord.spec.tables.table import Table

_SAFE_BITS = 52  # This is one less than float64 has, since the bound is itself computed in floating point.
_MAX_LISTED_COLUMNS = 5


class _Growth(Enum):
    """How fast an op's integer results can grow."""

    SUM = auto()
    PRODUCT = auto()
    UNBOUNDED = auto()


_GROWTH = {
    **dict.fromkeys(("cumsum", "cumulative_sum", "rolling_sum", "sum"), _Growth.SUM),
    **dict.fromkeys(("cumprod", "cumulative_prod", "prod"), _Growth.PRODUCT),
    **dict.fromkeys(("abs", "add", "diff", "floor_divide", "multiply", "negative"), _Growth.UNBOUNDED),
    **dict.fromkeys(("pow", "square", "subtract", "linalg.matrix_power", "linalg.trace"), _Growth.UNBOUNDED),
}


@dataclass
class TableResults:
    """An op's outputs for a table. Where they are float64, `integers` has the exact result of some columns."""

    outputs: dict[str, Array]
    integers: dict[int, Array] = field(default_factory=dict)  # by the column's position among those scanned
    notes: list[str] = field(default_factory=list)

    def require_one_dtype(self, table: "Table") -> None:
        """Reject a format that has one dtype for all columns, if that would round an integer column's result."""
        for position, column in self.integers.items():
            if (integer := exact.first_rounded(column, dtypes.float64)) is not None:
                raise NotAcceptableError(
                    f"the result {integer} of column {show(table.scanned[position])} would be rounded, since other "
                    "columns make the tensor float64; choose that column alone, accept the rounding with --dtype "
                    "float64 (dtype=float64 over REST), or take a scan's result as CSV or Parquet, with a dtype "
                    "for each column"
                )


def second_run_input(table: "Table", op: str, arguments: Mapping[str, Any]) -> Array | None:
    """Return an int64 table as float64, or a float64 table's integer columns as int64, or None if one run is enough."""
    if op not in _GROWTH or arguments.get("dtype") is not None:
        return None
    data, mask = missing.split(table.data)
    is_along_rows = _is_along_rows(arguments)
    is_column_scan = is_along_rows and runs_along_rows(OPS[op])
    if data.dtype != dtypes.int64 and not (is_column_scan and table.is_integer.any()):
        return None

    integers = np.where(table.is_integer if mask is None else table.is_integer & ~mask, data, 0)
    if not _may_be_large(integers, op, axis=0 if is_along_rows else None):
        return None
    other = dtypes.float64 if data.dtype == dtypes.int64 else dtypes.int64
    return missing.join(integers.astype(other), None if mask is None else mask.copy())


def reconcile(
    table: "Table", op: str, arguments: Mapping[str, Any], first: dict[str, Array], second: dict[str, Array]
) -> TableResults:
    """Combine the outputs for the table's own numbers with those for its `second_run_input`."""
    is_all_integers = table.data.dtype == dtypes.int64
    as_integers, as_floats = (first, second) if is_all_integers else (second, first)
    if as_integers["out"].dtype != dtypes.int64:  # Another operand has made the result floating.
        return TableResults(first)

    (wrapped, mask), (approximate, _) = missing.split(as_integers["out"]), missing.split(as_floats["out"])
    overflows = _find_overflows(op, wrapped, approximate, mask)
    if is_all_integers and not overflows.any():
        return TableResults(first)
    if not is_all_integers:
        overflows &= table.is_integer

    is_by_column = wrapped.shape == table.data.shape or (_is_along_rows(arguments) and wrapped.ndim > 0)
    is_exact = ~overflows & table.is_integer if is_by_column else ~overflows
    merged = np.where(is_exact, wrapped, approximate)
    results = TableResults({**as_floats, "out": missing.join(merged, mask)})

    subject = "the result"
    if is_by_column:
        has_overflow = overflows.reshape(-1, len(table.scanned)).any(axis=0)
        for position in np.flatnonzero(table.is_integer & ~has_overflow).tolist():
            column = missing.join(wrapped[..., position], None if mask is None else mask[..., position])
            if is_all_integers or exact.first_rounded(column, dtypes.float64) is not None:
                results.integers[position] = column
        subject = _name_columns([table.scanned[position] for position in np.flatnonzero(has_overflow)])
    if overflows.any():
        results.notes.append(f"{subject} became float64, since {op} overflows int64")
    if np.isinf(merged[overflows]).any():
        results.notes.append(f"{op} also overflows float64, whose largest number is 1.8e308, and gives Infinity there")
    return results


def _is_along_rows(arguments: Mapping[str, Any]) -> bool:
    return arguments.get("dim", arguments.get("axis")) in (0, -2, (0,), (-2,))


def _may_be_large(integers: Array, op: str, axis: int | None) -> bool:
    """Return whether any partial result could be too large for float64, in any order or grouping of the rows."""
    magnitudes = np.abs(integers, dtype=np.float64)
    if _GROWTH[op] is _Growth.SUM:
        return bool((magnitudes.sum(axis) >= 2.0**_SAFE_BITS).any())
    if _GROWTH[op] is _Growth.PRODUCT:
        return bool((np.log2(np.maximum(magnitudes, 1)).sum(axis) >= _SAFE_BITS).any())
    return True


def _find_overflows(op: str, wrapped: Array, approximate: Array, mask: Array | None) -> Array:
    """Return where int64 has wrapped. It is then off by a multiple of 2**64, far more than float64's rounding error."""
    overflows: Array = np.asarray(~(np.abs(approximate - wrapped) < 2.0**63))
    if _GROWTH[op] is _Growth.PRODUCT:
        overflows &= ~np.isnan(approximate)  # This is an infinite product times zero, and int64 rightly has 0.
    return overflows if mask is None else overflows & ~mask


def _name_columns(names: list[str]) -> str:
    listed = ", ".join(map(show, names[:_MAX_LISTED_COLUMNS]))
    more = f" and {len(names) - _MAX_LISTED_COLUMNS} more" if len(names) > _MAX_LISTED_COLUMNS else ""
    return f"column{'s' * (len(names) > 1)} {listed}{more}"
