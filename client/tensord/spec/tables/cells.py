"""A file's table as named Arrow columns, which is what every reader returns."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tensord.spec.dtypes import Array
from tensord.spec.tables import arrays
from tensord.spec.tables.arrays import ArrowArray

MAX_NOTES_PER_KIND = 5


@dataclass
class Cells:
    """A table, column by column, with notes for the user on how it was read."""

    names: list[str]  # "" for a column that has no name
    columns: list[ArrowArray]  # text without surrounding spaces or nulls, unless the table `has_schema`
    row_numbers: Array  # each row's number in the file, for messages
    delimiter: str | None = None  # None unless the file is a CSV file of several columns
    row_unit: str = "line"  # what messages call a row
    has_schema: bool = False  # whether the file gives each column a type
    has_nulls: bool = False  # whether the format has a null, so that a cell is not empty by accident
    stored_numbers: dict[int, Array] = field(default_factory=dict)  # by column, the cells that were not stored as text
    left_out: dict[int, str] = field(default_factory=dict)  # by column, the file's own reason not to scan it
    empty_above: Array | None = None  # for each row, the number of empty rows that were dropped just above it
    details: dict[str, Any] = field(default_factory=dict)  # what the format adds to the report, such as the sheet
    notes: list[str] = field(default_factory=list)
    note_counts: Counter[str | None] = field(default_factory=Counter)

    def place(self, row: int) -> str:
        """Return where a row is in the file, such as "line 3"."""
        return f"{self.row_unit} {self.row_numbers[row]}"

    def with_empty_rows(self) -> "Cells":
        """Return a copy in which the empty rows between other rows are restored."""
        assert self.empty_above is not None
        count = len(self.row_numbers)
        positions = np.cumsum(self.empty_above + 1) - 1
        sources = np.full(positions[-1] + 1, count)  # one past the last row, where an empty cell is appended
        sources[positions] = np.arange(count)
        return replace(
            self,
            columns=[arrays.take(pa.concat_arrays([c, arrays.empty_strings(1)]), sources) for c in self.columns],
            row_numbers=np.repeat(self.row_numbers - positions, self.empty_above + 1) + np.arange(len(sources)),
            stored_numbers={j: np.append(flags, False)[sources] for j, flags in self.stored_numbers.items()},
            empty_above=None,
        )

    def note(self, text: str, kind: str | None = None) -> None:
        """Add a note. Those of one `kind` are limited, so that a note for each line does not bury the others."""
        self.note_counts[kind] += 1
        if kind is None or self.note_counts[kind] <= MAX_NOTES_PER_KIND:
            self.notes.append(text)
        elif self.note_counts[kind] == MAX_NOTES_PER_KIND + 1:
            self.notes.append(f"there are more {kind}, which are not listed")
