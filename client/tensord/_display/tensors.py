"""A tensor as a grid of its corners."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensord._display.blocks import Block, Grid, Heading, byte_size
from tensord.spec import missing
from tensord.spec.dtypes import NAMES, Array, DType

T = TypeVar("T")

_EDGE, _MOST = 5, 20  # of rows and of columns
_MOST_MATRICES = 4
_DECIMALS = 6
_ACROSS, _DOWN = "\N{MIDLINE HORIZONTAL ELLIPSIS}", "\N{VERTICAL ELLIPSIS}"


class Corners(NamedTuple):
    """What is shown of a tensor that has elements: the same runs of rows and columns, in each of a few matrices."""

    shape: tuple[int, ...]
    matrices: list[tuple[int, ...]]
    runs: list[list[range]]  # for each of the last two dims

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Corners":
        leading = shape[:-2]
        count = math.prod(leading)
        numbers = range(count) if count <= _MOST_MATRICES else (0, count - 1)
        matrices = [tuple(map(int, np.unravel_index(number, leading))) for number in numbers]
        runs = [[range(size)] if size <= _MOST else [range(_EDGE), range(size - _EDGE, size)] for size in shape[-2:]]
        return cls(shape, matrices, runs)

    def taken(self, array: Array) -> Array:
        """With one dim for the matrices, and then the others."""
        places = np.ix_(*[[place for run in runs for place in run] for runs in self.runs])
        return missing.rearrange(lambda part: np.stack([part[(*matrix, *places)] for matrix in self.matrices]), array)

    def grid(self, taken: Array) -> Grid:
        *_, row_runs, column_runs = [[range(1)], [range(1)], *self.runs]
        rows, columns = ([str(place) for run in runs for place in run] for runs in (row_runs, column_runs))
        texts = _texts(taken).reshape(len(self.matrices), len(rows), len(columns)).tolist()
        columns = _with_break(columns, column_runs, _ACROSS)
        skipped = (_DOWN, [_DOWN if label != _ACROSS else "" for label in columns])
        body: list[tuple[str, Sequence[str]]] = []
        for matrix, cells in zip(self.matrices, texts, strict=True):
            if body and len(self.matrices) < math.prod(self.shape[:-2]):
                body.append(skipped)
            labels = [", ".join([*map(str, matrix), row]) if self.shape[1:] else "" for row in rows]
            own = [(label, _with_break(row, column_runs, _ACROSS)) for label, row in zip(labels, cells, strict=True)]
            body += _with_break(own, row_runs, skipped)
        return Grid(columns if self.shape else [], body)


def _with_break(items: list[T], runs: Sequence[range], mark: T) -> list[T]:
    return [*items[: len(runs[0])], mark, *items[len(runs[0]) :]] if runs[1:] else items


def _texts(array: Array) -> Array:
    """All in one format, so that they line up. What lies in a gap has no say in it."""
    data, mask = missing.split(array)
    is_present = np.ones(data.shape, bool) if mask is None else ~mask
    texts = np.full(data.shape, "--", object)
    if is_present.any():
        present = data[is_present]
        line = np.array2string(
            present,
            sys.maxsize,
            precision=_DECIMALS,
            # NumPy would turn to exponents as soon as one number is a thousand times another.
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
    head, corners = (
        heading(title, array.shape, array.dtype, "masked" * missing.is_masked(array)),
        Corners.of(array.shape),
    )
    return [head, corners.grid(corners.taken(array))] if array.size else [head]
