"""Helpers for the tests of named tensors."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psutil


def assert_same(found, expected):
    """Compare dtypes, shapes, masks, and the values that are not masked."""
    assert (found.dtype, np.ma.isMaskedArray(found)) == (
        expected.dtype.newbyteorder("="),
        np.ma.isMaskedArray(expected),
    )
    np.testing.assert_array_equal(mask := np.ma.getmaskarray(found), np.ma.getmaskarray(expected), strict=True)
    np.testing.assert_array_equal(np.ma.getdata(found)[~mask], np.ma.getdata(expected)[~mask])


@contextmanager
def bytes_moved(pid=None):
    """Yield an object that afterwards has the bytes of files that a process has `read` and `written` in the block."""
    process, moved = psutil.Process(pid), SimpleNamespace()
    before = process.io_counters()
    yield moved
    after = process.io_counters()
    moved.read, moved.written = after.read_chars - before.read_chars, after.write_chars - before.write_chars
