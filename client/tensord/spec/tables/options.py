"""What a caller can say about how a table is read, and how much memory that may take."""

import csv
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensord.spec.errors import InvalidArgumentError, TooLargeError, show
from tensord.spec.ops.definition import Op
from tensord.spec.ops.tags import Tag

MAX_COLUMNS = 1 << 16
COLUMN_BYTES = 8192  # the memory that reading a column takes, apart from its cells


class TableOptions(NamedTuple):
    """How to read a table. An option that is None is decided from the file."""

    columns: Sequence[str] | None = None  # the columns to scan
    by: Sequence[str] | None = None  # the columns that group the rows
    decimal: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    skip: int | None = None  # the number of lines above the table
    sheet: str | None = None
    encoding: str | None = None
    dtype: str | None = None  # what the numbers will be cast to; if it is floating, large integers may be rounded
    is_appended: bool = False  # whether the rows extend a tensor, so that a column without values keeps its place
    stored_columns: Sequence[str] = ()  # that tensor's column names, which are the default for a table with a header


class Budget(NamedTuple):
    """The limit on what a compressed file expands to, and a function that is told of memory before it is used."""

    max_inflated_size: int
    flag: str  # the flag that raises the limit
    reserve: Callable[[int], None] = lambda size: None

    def check_inflated_size(self, size: int) -> None:
        if size > self.max_inflated_size:
            raise TooLargeError(
                f"the table inflates to more than the limit of {self.max_inflated_size} bytes; {self.flag} raises it"
            ).with_fields(limit=self.max_inflated_size)


def runs_along_rows(op: Op) -> bool:
    """Return whether an op is a scan, a window or a recurrence along `dim`. On a table, that is 0 by default."""
    return not op.tags.isdisjoint((Tag.SCAN, Tag.WINDOW, Tag.RECURRENCE)) and "dim" in op.parameters


def asks_for_float64(dtype: str | None) -> bool:
    """Check a dtype that is given for a table, and not as an op's argument."""
    if dtype not in (None, "float64"):
        raise InvalidArgumentError(f"dtype is {show(dtype)}; a table can only be asked for as float64")
    return dtype is not None


def check_width(width: int) -> None:
    if width > MAX_COLUMNS:
        raise TooLargeError(f"a row has {width} cells, and a table has at most {MAX_COLUMNS} columns")


def split_names(text: str) -> list[str]:
    """Split a comma-separated list of column names. A name that contains a comma must be quoted."""
    try:
        return next(csv.reader([text], skipinitialspace=True), [])
    except csv.Error:
        raise InvalidArgumentError(f"{show(text)} is not a list of columns, such as A,B") from None
