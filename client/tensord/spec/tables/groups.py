"""Group a table's rows, giving each the integer key that an op takes as its `by` argument."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import show
from tensord.spec.tables import arrays, dates, numbers
from tensord.spec.tables.columns import Column
from tensord.spec.tables.labels import Labels

_MAX_GROUPS_CHECKED = 30  # Checking the order of a group's dates is slow, because they must be parsed.


class Groups:
    """The groups of rows whose cells in `columns` have the same text, numbered in order of first appearance.

    A row with an empty cell there is in no group.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = [column.name for column in columns]
        encoded = [_encode(column) for column in columns]
        self.is_missing: Array = np.logical_or.reduce([codes < 0 for codes, _ in encoded])
        rows = np.flatnonzero(~self.is_missing)

        keys = np.zeros(len(rows), np.int64)
        for codes, labels in encoded:
            combined = arrays.from_numpy(keys * len(labels) + codes[rows]).dictionary_encode()
            keys = arrays.to_numpy(combined.indices, np.int64)
        self._keys = np.full(len(self.is_missing), -1)
        self._keys[rows] = keys

        first_rows = rows[np.flatnonzero(np.diff(np.maximum.accumulate(keys), prepend=-1))]
        by_column = [[labels[code] for code in codes[first_rows].tolist()] for codes, labels in encoded]
        self._labels = list(zip(*by_column, strict=True))

    def __len__(self) -> int:
        return len(self._labels)

    def keys(self) -> Array:
        """Return each row's group, as a new array that is masked where a row has none."""
        return missing.join(np.maximum(self._keys, 0), self.is_missing.copy() if self.is_missing.any() else None)

    def label(self, group: int) -> str:
        return ", ".join(self._labels[group])

    def rows(self, group: int) -> Array:
        return np.flatnonzero(self._keys == group)

    def similar_labels_warning(self) -> str | None:
        """Return a warning if two groups have labels so similar that they were probably meant to be one."""
        seen: dict[tuple[str | float, ...], int] = {}
        for group, key in enumerate(self._labels):
            if (other := seen.setdefault(tuple(map(_canonical_label, key)), group)) != group:
                one, another = show(self.label(other)), show(self.label(group))
                return f"{one} and {another} are scanned as two groups; if they are one, spell them alike"
        return None

    def find_date_orders(self, cells: Labels) -> tuple[str | None, str | None]:
        """Return the label of a group whose dates descend and, if there is one, that of a group whose dates ascend.

        Only the largest groups are checked.
        """
        largest = self._largest()
        dates_by_label = {self.label(group): cells.take(dates.spread(self.rows(group))) for group in largest}
        descending = next((label for label, values in dates_by_label.items() if dates.are_newest_first(values)), None)
        ascending = (label for label, column in dates_by_label.items() if dates.are_newest_first(column[::-1]))
        return descending, descending and next(ascending, None)

    def find_unordered(self, cells: Labels) -> str | None:
        """Return the label of one of the largest groups whose dates go both forward and back, if there is one."""
        for group in self._largest():
            rows = self.rows(group)
            if dates.are_unordered(cells.take(rows[dates.rows_to_compare(len(rows))])):
                return self.label(group)
        return None

    def _largest(self) -> list[int]:
        sizes = np.bincount(self._keys + 1)[1:]
        largest: list[int] = np.argsort(-sizes, kind="stable")[:_MAX_GROUPS_CHECKED].tolist()
        return largest


def _encode(column: Column) -> tuple[Array, list[str]]:
    """Return the index of each row's label, or -1 if it has none, and the labels.

    Their whitespace and their Unicode form are normalized. Among text, NA is a name like any other.
    """
    encoded = column.cells.texts.dictionary_encode()
    code_of = {"": -1}
    labels = (unicodedata.normalize("NFC", " ".join(cell.split())) for cell in encoded.dictionary.to_pylist())
    codes = np.array([code_of.setdefault(label, len(code_of) - 1) for label in labels])
    codes = codes[arrays.to_numpy(encoded.indices, np.int32)]
    if column.is_missing.any() and column.why_not_numeric() in (None, "dates"):
        codes[column.is_missing] = -1
    return codes, list(code_of)[1:]


def _canonical_label(label: str) -> str | float:
    label = "".join(filter(str.isprintable, label))
    is_short_number = len(label) < 16 and numbers.is_plain(label)  # float64 would merge longer identifiers
    return float(label) if is_short_number and "e" not in label.lower() else label.casefold()
