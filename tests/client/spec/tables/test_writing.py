"""Writing numbers of each dtype as CSV, Parquet and Arrow."""

import io

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tensord.spec import wire
from tests.support.tables import encoded, written

READERS = {wire.PARQUET: pl.read_parquet, wire.ARROW_FILE: pl.read_ipc, wire.ARROW_STREAM: pl.read_ipc_stream}


@given(st.lists(st.floats(allow_nan=False), min_size=1))
def test_a_float_is_written_as_one_that_reads_back_exactly(values):
    cells = [cell for [cell] in written(None, {"x": np.array(values)})[1:]]
    assert np.array(list(map(float, cells))).tobytes() == np.array(values).tobytes()
    assert not any(cell.lstrip("-").isdigit() for cell in cells)


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        (
            np.array([12345678901.5, 1e15, 1e16, -np.inf, np.nan]),
            "12345678901.5 1000000000000000.0 1e+16 -Infinity NaN",
        ),
        (np.array([0.1, 2], np.float32), "0.1 2.0"),
        (np.array([0.1, 2], np.float16), "0.1 2.0"),
        (np.array([2**64 - 1], np.uint64), "18446744073709551615"),
        (np.array([True, False]), "True False"),
        (np.array([1 + 2j]), "(1+2j)"),
    ],
)
def test_each_dtype_in_csv(values, cells):
    assert written(None, {"x": values})[1:] == [[cell] for cell in cells.split()]


@pytest.mark.parametrize("format", READERS)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32", "bfloat16"])
def test_a_missing_value_is_null(format, dtype):
    x = np.ma.array(np.array([[1, 0], [0, 1]], dtype), mask=[[0, 0], [1, 0]], fill_value=0)
    frame = READERS[format](io.BytesIO(encoded(None, {"out": x}, format)))
    assert frame.to_dict(as_series=False) == {"out_0": [1, None], "out_1": [0, 1]}


def test_complex_numbers_are_refused_by_the_formats_that_lack_them():
    with pytest.raises(td.TensordError, match="complex"):
        encoded(None, {"out": np.array([1j])}, wire.PARQUET)
