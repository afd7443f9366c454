"""Reduce a column of text to the few patterns that its cells follow, so that Python examines each pattern only once.

A cell's pattern is the cell with every digit replaced by 1, except for a 0 that starts a run of digits. `$4,025.50` has
the pattern `$1,011.11`. Whether a cell is a number, and in which notation, depends only on its pattern.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow.compute as pc

from tensord.spec.dtypes import Array
from tensord.spec.tables import arrays
from tensord.spec.tables.arrays import ArrowArray

_ZERO = ord("0")
_FULL_WIDTH_ZERO = ord("\N{FULLWIDTH DIGIT ZERO}")
_BLOCK_BYTES = 1 << 18  # NumPy's temporaries of this size stay in the cache


class Patterns:
    """The distinct patterns of a column, in order of first appearance, and for each cell the index of its pattern.

    The cells that are `marked` get other indices than the rest, even if they have the same pattern.
    """

    def __init__(self, texts: ArrowArray, marked: Array | None = None) -> None:
        self._texts = _with_ascii_digits(texts)
        encoded = _replace_digits(self._texts).dictionary_encode()
        self.distinct, self.indices = encoded.dictionary, arrays.to_numpy(encoded.indices, np.int32)
        self.is_marked = np.zeros(len(self.distinct), bool)
        if marked is not None:
            encoded = arrays.from_numpy(2 * self.indices.astype(np.int64) + marked).dictionary_encode()
            originals, is_marked = np.divmod(arrays.to_numpy(encoded.dictionary, np.int64), 2)
            self.distinct, self.is_marked = arrays.take(self.distinct, originals), is_marked.astype(bool)
            self.indices = arrays.to_numpy(encoded.indices, np.int32)

    def select(self, is_selected: Array) -> dict[int, str]:
        """Return some of the patterns, by index."""
        patterns = arrays.keep(self.distinct, is_selected).to_pylist()
        return dict(zip(np.flatnonzero(is_selected).tolist(), patterns, strict=True))

    def first_row(self, index: int) -> int:
        return int((self.indices == index).argmax())

    def rows_where(self, test: Callable[[str], bool]) -> Array:
        """Return for each cell whether its pattern passes the test."""
        passes: Array = np.array([test(pattern) for pattern in self.distinct.to_pylist()], bool)
        return passes[self.indices]

    def rows_of(self, indices: list[int]) -> Array:
        """Return for each cell whether it has one of these patterns."""
        is_listed = np.zeros(len(self.distinct), bool)
        is_listed[indices] = True
        return is_listed[self.indices]

    def rewrite(self, templates: Mapping[int, str]) -> ArrowArray:
        """Return the cells whose pattern has a template, each as that template filled with the cell's own digits.

        A template has as many digits as its pattern.
        """
        has_template = np.zeros(len(self.distinct), bool)
        has_template[list(templates)] = True
        is_kept = np.ones(1, bool) if has_template.all() else has_template[self.indices]
        cells = arrays.keep(self._texts, is_kept)
        if self.select(has_template) == templates:
            return cells

        positions = np.zeros(len(self.distinct), np.int32)
        positions[list(templates)] = np.arange(len(templates))
        indices = positions[self.indices if is_kept.all() else self.indices[is_kept]]
        offsets, target = arrays.text_bytes(arrays.take(arrays.from_strings(list(templates.values())), indices))
        source, target = arrays.text_bytes(cells)[1], target.copy()
        target[_is_digit(target)] = source[_is_digit(source)]
        return arrays.text_from_bytes(offsets, target)


def _is_digit(data: Array) -> Array:
    return data - np.uint8(_ZERO) < 10


def _with_ascii_digits(texts: ArrowArray) -> ArrowArray:
    is_ascii = arrays.text_bytes(texts)[1].max(initial=0) < 128
    if not is_ascii and arrays.matches(texts, "[\uff10-\uff19]").any():
        for digit in range(10):
            texts = pc.replace_substring(texts, chr(_FULL_WIDTH_ZERO + digit), str(digit))
    return texts


def _replace_digits(texts: ArrowArray) -> ArrowArray:
    offsets, data = arrays.text_bytes(texts)
    patterns = np.empty(len(data) + 1, np.uint8)
    patterns[0] = 0
    for begin in range(0, len(data), _BLOCK_BYTES):
        block = data[begin : begin + _BLOCK_BYTES + 1]  # with the byte before those that are replaced
        is_digit, current = _is_digit(block), block[1:]
        is_replaced = is_digit[1:] & (is_digit[:-1] | (current != _ZERO))
        patterns[begin + 1 : begin + len(block)] = current - is_replaced.view(np.uint8) * (
            current - np.uint8(_ZERO + 1)
        )

    # A cell's first byte does not continue the digits at the end of the cell before it.
    starts = offsets[: np.searchsorted(offsets, len(data))]
    first = data[starts]
    patterns[starts] = np.where(_is_digit(first) & (first != _ZERO), np.uint8(_ZERO + 1), first)
    return arrays.text_from_bytes(offsets, patterns)
