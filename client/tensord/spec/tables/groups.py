"""The groups of a table's rows. Put one after another, they are the segments of a single scan."""

import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import show
from tensord.spec.tables import dates, numbers
from tensord.spec.tables.columns import TextColumn

_MOST_DATED = 30  # groups whose dates are parsed, which is slow


class Groups:
    """Rows belong together if their cells in `columns` are the same text. Groups count in order of appearance."""

    def __init__(self, columns: Sequence[TextColumn]) -> None:
        self.columns = [column.name for column in columns]
        found: dict[tuple[str, ...], int] = {}
        codes = np.array([found.setdefault(key, len(found)) for key in zip(*map(_labels, columns), strict=True)])
        self._keys = list(found)
        self._order = np.argsort(codes, kind="stable")
        self._edges = np.concatenate([[0], np.bincount(codes).cumsum()])

    def __len__(self) -> int:
        return len(self._keys)

    def label(self, group: int) -> str:
        return ", ".join(self._keys[group])

    def rows(self, group: int) -> Array:
        return self._order[self._edges[group] : self._edges[group + 1]]

    def gather(self, data: Array, reverse: bool) -> tuple[Array, Array]:
        """The `x` and the `reset` of that scan."""
        reset = np.zeros((len(data), 1), bool)
        reset[self._edges[1:] - 1 if reverse else self._edges[:-1]] = True
        return data[self._order], reset

    def restore_order(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """Its results in the table's own order, with indices that point at the table's rows."""
        places = np.argsort(self._order)
        restored = {name: array[places] for name, array in outputs.items()}
        if "indices" in restored:
            indices, mask = missing.split(restored["indices"])
            restored["indices"] = missing.join(self._order[indices], mask)
        return restored

    def lookalikes(self) -> str | None:
        """A warning, if two groups were probably meant to be one."""
        seen: dict[tuple[str | float, ...], int] = {}
        for group, key in enumerate(self._keys):
            if (other := seen.setdefault(tuple(map(_likeness, key)), group)) != group:
                one, another = show(self.label(other)), show(self.label(group))
                return f"{one} and {another} are scanned as two groups; if they are one, spell them alike"
        return None

    def running_back(self, cells: Sequence[str]) -> tuple[str | None, str | None]:
        """Among the largest groups: one whose dates in `cells` run newest first, and if so, one whose dates do not."""
        largest = np.argsort(-np.diff(self._edges), kind="stable")[:_MOST_DATED].tolist()
        dated = {self.label(group): [cells[row] for row in self.rows(group).tolist()] for group in largest}
        back = next((label for label, own in dated.items() if dates.run_newest_first(own)), None)
        return back, back and next((label for label, own in dated.items() if dates.run_newest_first(own[::-1])), None)


def _labels(column: TextColumn) -> list[str]:
    """With one way to space words, and one to write an accent."""
    tidy = {cell: unicodedata.normalize("NFC", " ".join(cell.split())) for cell in dict.fromkeys(column.cells)}
    if "" in tidy:  # it may mean "as above", as under a spreadsheet's merged cells, or "unknown"
        column.refuse("", "names no group; fill it in or remove the row")
    return [tidy[cell] for cell in column.cells]


def _likeness(label: str) -> str | float:
    label = "".join(filter(str.isprintable, label))
    is_short_number = len(label) < 16 and numbers.are_plain([label])  # float64 would merge longer identifiers
    return float(label) if is_short_number and "e" not in label.lower() else label.casefold()
