"""Collect Python values, from JSON or from a sheet, into columns of text."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tensord.spec.dtypes import Array
from tensord.spec.tables import arrays
from tensord.spec.tables.arrays import ArrowArray

BATCH_CELLS = 1 << 16  # about how many Python values exist at once


class ColumnBuilder:
    """A column that grows batch by batch. It remembers which cells were numbers, since their decimal mark is known."""

    def __init__(self, to_text: Callable[[Any], str]) -> None:
        self._to_text = to_text
        self._texts, self._is_number = [arrays.empty_strings(0)], [np.zeros(0, bool)]

    def extend(self, values: Sequence[Any]) -> None:
        self._texts.append(arrays.from_strings(list(map(self._to_text, values))))
        self._is_number.append(np.array([type(value) in (int, float) for value in values], bool))

    def pad(self, count: int) -> None:
        self._texts.append(arrays.empty_strings(count))
        self._is_number.append(np.zeros(count, bool))

    def finish(self) -> tuple[ArrowArray, Array]:
        return pa.concat_arrays(self._texts), np.concatenate(self._is_number)
