"""Display a tensor as a grid of numbers, which for a large tensor has only its first and last rows and columns."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensord._display.blocks import Block, Grid, Heading, byte_size
from tensord.spec import missing
from tensord.spec.dtypes import NAMES, Array, DType

T = TypeVar("T")

_EDGE_ITEMS, _MAX_ITEMS = 5, 20  # These apply to both rows and columns.
_MAX_MATRICES = 4
_DECIMALS = 6
_ACROSS, _DOWN = "\N{MIDLINE HORIZONTAL ELLIPSIS}", "\N{VERTICAL ELLIPSIS}"


class Corners(NamedTuple):
    """The part of a non-empty tensor that is shown: the same ranges of rows and columns in each of a few matrices."""

    shape: tuple[int, ...]
    matrices: list[tuple[int, ...]]
    ranges: list[list[range]]  # The ranges shown along each of the last two dims.

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Corners":
        leading = shape[:-2]
        count = math.prod(leading)
        numbers = range(count) if count <= _MAX_MATRICES else (0, count - 1)
        matrices = [tuple(map(int, np.unravel_index(number, leading))) for number in numbers]
        ranges = [
            [range(size)] if size <= _MAX_ITEMS else [range(_EDGE_ITEMS), range(size - _EDGE_ITEMS, size)]
            for size in shape[-2:]
        ]
        return cls(shape, matrices, ranges)

    def select(self, array: Array) -> Array:
        """Return the elements that are shown, with the matrices stacked along the first dim."""
        indices = np.ix_(*[[index for span in ranges for index in span] for ranges in self.ranges])
        return missing.rearrange(lambda part: np.stack([part[(*matrix, *indices)] for matrix in self.matrices]), array)

    def grid(self, selected: Array) -> Grid:
        """Format the result of `select`, with indices as labels and ellipses where elements are left out."""
        *_, row_ranges, column_ranges = [[range(1)], [range(1)], *self.ranges]
        rows, columns = ([str(index) for span in ranges for index in span] for ranges in (row_ranges, column_ranges))
        texts = _format_numbers(selected).reshape(len(self.matrices), len(rows), len(columns)).tolist()
        columns = _with_ellipsis(columns, column_ranges, _ACROSS)
        skipped = (_DOWN, [_DOWN if label != _ACROSS else "" for label in columns])
        body: list[tuple[str, Sequence[str]]] = []
        for matrix, cells in zip(self.matrices, texts, strict=True):
            if body and len(self.matrices) < math.prod(self.shape[:-2]):
                body.append(skipped)
            labels = [", ".join([*map(str, matrix), row]) if self.shape[1:] else "" for row in rows]
            labelled_rows = [
                (label, _with_ellipsis(row, column_ranges, _ACROSS)) for label, row in zip(labels, cells, strict=True)
            ]
            body += _with_ellipsis(labelled_rows, row_ranges, skipped)
        return Grid(columns if self.shape else [], body)


def _with_ellipsis(items: list[T], ranges: Sequence[range], mark: T) -> list[T]:
    return [*items[: len(ranges[0])], mark, *items[len(ranges[0]) :]] if ranges[1:] else items


def _format_numbers(array: Array) -> Array:
    """Format all elements alike, so that they line up. The data under a missing value does not affect the format."""
    data, mask = missing.split(array)
    is_present = np.ones(data.shape, bool) if mask is None else ~mask
    texts = np.full(data.shape, "--", object)
    if is_present.any():
        present = data[is_present]
        line = np.array2string(
            present,
            sys.maxsize,
            precision=_DECIMALS,
            # NumPy would switch to exponents as soon as one number is a thousand times another.
            suppress_small=data.dtype.kind == "f" and not ((present != 0) & (np.abs(present) < 1e-4)).any(),
            separator="\0",
            threshold=sys.maxsize,
            floatmode="maxprec_equal",
        )
        texts[is_present] = line[1:-1].split("\0")
    return texts


def heading(title: str, shape: Sequence[Any], dtype: DType, *more: str) -> Heading:
    count = math.prod(shape) * dtype.itemsize
    size = [byte_size(count)] if type(count) is int else []
    return Heading(title, " \N{MIDDLE DOT} ".join([NAMES[dtype], f"shape {tuple(shape)}", *size, *filter(None, more)]))


def array_blocks(title: str, array: Array) -> list[Block]:
    head = heading(title, array.shape, array.dtype, "masked" if missing.is_masked(array) else "")
    corners = Corners.from_shape(array.shape)
    return [head, corners.grid(corners.select(array))] if array.size else [head]
