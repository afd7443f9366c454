"""Group a table's rows. Sorted by group, the rows can be scanned in one call that resets at each group."""

import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import show
from tensord.spec.tables import dates, numbers
from tensord.spec.tables.columns import TextColumn

_MAX_GROUPS_CHECKED = 30  # Checking the order of a group's dates is slow, because they must be parsed.


class Groups:
    """The groups of rows whose cells in `columns` have the same text, numbered in order of first appearance."""

    def __init__(self, columns: Sequence[TextColumn]) -> None:
        self.columns = [column.name for column in columns]
        group_of: dict[tuple[str, ...], int] = {}
        codes = np.array([group_of.setdefault(key, len(group_of)) for key in zip(*map(_labels, columns), strict=True)])
        self._keys = list(group_of)
        self._order = np.argsort(codes, kind="stable")
        self._edges = np.concatenate([[0], np.bincount(codes).cumsum()])

    def __len__(self) -> int:
        return len(self._keys)

    def label(self, group: int) -> str:
        return ", ".join(self._keys[group])

    def rows(self, group: int) -> Array:
        return self._order[self._edges[group] : self._edges[group + 1]]

    def gather(self, data: Array, reverse: bool) -> tuple[Array, Array]:
        """Return the rows sorted by group, and the `reset` argument that restarts a scan at each group."""
        reset = np.zeros((len(data), 1), bool)
        reset[self._edges[1:] - 1 if reverse else self._edges[:-1]] = True
        return data[self._order], reset

    def restore_order(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return the scan's results in the table's row order, with indices that refer to the table's rows."""
        inverse = np.argsort(self._order)
        restored = {name: array[inverse] for name, array in outputs.items()}
        if "indices" in restored:
            indices, mask = missing.split(restored["indices"])
            restored["indices"] = missing.join(self._order[indices], mask)
        return restored

    def similar_labels_warning(self) -> str | None:
        """Return a warning if two groups have labels so similar that they were probably meant to be one."""
        seen: dict[tuple[str | float, ...], int] = {}
        for group, key in enumerate(self._keys):
            if (other := seen.setdefault(tuple(map(_canonical_label, key)), group)) != group:
                one, another = show(self.label(other)), show(self.label(group))
                return f"{one} and {another} are scanned as two groups; if they are one, spell them alike"
        return None

    def find_date_orders(self, cells: Sequence[str]) -> tuple[str | None, str | None]:
        """Return the label of a group whose dates descend and, if there is one, that of a group whose dates ascend.

        Only the largest groups are checked.
        """
        largest = np.argsort(-np.diff(self._edges), kind="stable")[:_MAX_GROUPS_CHECKED].tolist()
        dates_by_label = {self.label(group): [cells[row] for row in self.rows(group).tolist()] for group in largest}
        descending = next((label for label, values in dates_by_label.items() if dates.are_newest_first(values)), None)
        ascending = (label for label, column in dates_by_label.items() if dates.are_newest_first(column[::-1]))
        return descending, descending and next(ascending, None)


def _labels(column: TextColumn) -> list[str]:
    """Return the column's cells with their whitespace and their Unicode form normalized."""
    normalized = {cell: unicodedata.normalize("NFC", " ".join(cell.split())) for cell in dict.fromkeys(column.cells)}
    if "" in normalized:  # it may mean "as above", as under a spreadsheet's merged cells, or "unknown"
        column.reject("", "names no group; fill it in or remove the row")
    return [normalized[cell] for cell in column.cells]


def _canonical_label(label: str) -> str | float:
    label = "".join(filter(str.isprintable, label))
    is_short_number = len(label) < 16 and numbers.are_plain([label])  # float64 would merge longer identifiers
    return float(label) if is_short_number and "e" not in label.lower() else label.casefold()
