"""Measure a workbook before calamine loads it.

calamine allocates the whole rectangle between a sheet's outermost cells, and copies a shared string into each cell that
uses it. A tiny file can therefore need more memory than the machine has, which would end the process.
"""

import array
import functools
import io
import posixpath
import string
import zipfile
from collections.abc import Callable
from xml.parsers import expat

from tensord.spec.errors import MalformedDataError, TooLargeError, format_count, show
from tensord.spec.tables.options import COLUMN_BYTES, Budget, check_width

_STORED_CELL_BYTES = 32  # what calamine takes for a cell
_CELL_BYTES, _TEXT_COPIES = 192, 8  # what reading takes, from the bytes to the tensor


class Archive:
    """The XML files of a workbook. Opening it checks their total size."""

    def __init__(self, data: bytes, budget: Budget) -> None:
        self._zip, self._budget = zipfile.ZipFile(io.BytesIO(data)), budget
        self._members = {
            posixpath.basename(info.filename.replace("\\", "/")).lower(): info for info in self._zip.filelist
        }
        if "workbook.xml" not in self._members:
            raise ValueError("it has no workbook.xml")
        size = sum(info.file_size for info in self._zip.filelist)
        budget.check_inflated_size(size)
        budget.reserve(2 * size)

        # zipfile reads no more than a member's declared size, and then fails if the checksum shows that there is more.
        if (damaged := self._zip.testzip()) is not None:
            raise ValueError(f"{show(damaged)} is damaged")
        self._sheet_files = self._find_sheet_files()
        self._string_lengths = self._measure_shared_strings()

    def reserve_sheet(self, name: str) -> bool:
        """Reserve the memory for reading a sheet, and return whether it has any cells."""
        if name not in self._sheet_files:
            raise MalformedDataError(f"not a valid xlsx file: it does not say where the sheet {show(name)} is")
        extent = _Extent(self._string_lengths)
        self._parse(self._sheet_files[name], extent.start, extent.text)
        if not extent.columns:
            return False

        height, width = extent.bottom - extent.top + 1, max(extent.columns) - min(extent.columns) + 1
        check_width(width)
        try:
            self._budget.check_inflated_size(_STORED_CELL_BYTES * height * width + extent.text_size)
        except TooLargeError as error:
            span = f"the sheet spans {format_count(height, 'row')} and {format_count(width, 'column')}"
            raise TooLargeError(f"{span}, and {error.detail}").with_fields(limit=error.limit) from None
        self._budget.reserve((_CELL_BYTES * height + COLUMN_BYTES) * width + _TEXT_COPIES * extent.text_size)
        return True

    def _parse(
        self, file: str, start: Callable[[str, dict[str, str]], None], text: Callable[[str], None] | None = None
    ) -> None:
        parser = expat.ParserCreate()
        parser.buffer_text, parser.StartElementHandler, parser.CharacterDataHandler = True, start, text
        with self._zip.open(self._members[file]) as member:
            while block := member.read(1 << 20):
                parser.Parse(block)
            parser.Parse(b"", True)

    def _find_sheet_files(self) -> dict[str, str]:
        elements: list[tuple[str, dict[str, str]]] = []

        def start(tag: str, attributes: dict[str, str]) -> None:
            if (name := _local_name(tag)) in ("sheet", "Relationship"):
                elements.append((name, {_local_name(key): value for key, value in attributes.items()}))

        self._parse("workbook.xml", start)
        self._parse("workbook.xml.rels", start)
        files = {e["Id"]: posixpath.basename(e["Target"]).lower() for tag, e in elements if tag == "Relationship"}
        return {e["name"]: files[e["id"]] for tag, e in elements if tag == "sheet" and e.get("id") in files}

    def _measure_shared_strings(self) -> "array.array[int]":
        lengths = array.array("q")

        def start(tag: str, attributes: dict[str, str]) -> None:
            if _local_name(tag) == "si":
                lengths.append(0)

        def text(content: str) -> None:
            if lengths:
                lengths[-1] += len(content.encode())

        if "sharedstrings.xml" in self._members:
            self._parse("sharedstrings.xml", start, text)
        return lengths


class _Extent:
    """Follows a sheet's XML, to find where the cells with values are, and the size of their text."""

    def __init__(self, string_lengths: "array.array[int]") -> None:
        self.top, self.bottom, self.text_size = 1 << 62, 0, 0
        self.columns: set[int] = set()
        self._string_lengths, self._row, self._column, self._is_shared = string_lengths, 0, 0, False

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        name = _local_name(tag)
        if name == "c":
            self._is_shared = attributes.get("t") == "s"
            if reference := attributes.get("r"):  # Without one, a cell follows the one before it.
                letters = reference.rstrip(string.digits)
                self._row, self._column = int(reference[len(letters) :]), _column_number(letters)
            else:
                self._column += 1
        elif name in ("v", "is"):
            self.columns.add(self._column)
            if not self.top <= self._row <= self.bottom:
                self.top, self.bottom = min(self.top, self._row), max(self.bottom, self._row)
        elif name == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0

    def text(self, content: str) -> None:
        is_index = self._is_shared and content.strip().isdecimal()
        self.text_size += self._string_lengths[int(content)] if is_index else len(content)


@functools.lru_cache(maxsize=256)
def _local_name(name: str) -> str:
    return name.rpartition(":")[2]


@functools.lru_cache(maxsize=1 << 14)
def _column_number(letters: str) -> int:
    """Return the number of a column such as AB."""
    if len(letters) > 3:
        raise ValueError(f"there is no column {show(letters)}")
    return functools.reduce(lambda number, letter: 26 * number + ord(letter) - ord("A") + 1, letters.upper(), 0)
