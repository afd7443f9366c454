"""Columns of labels as group keys. The reference is a plain comparison of the labels."""

import datetime
import decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import tensord as td
from tensord._tables.keys import group_keys

NAN = float("nan")
LABELS = {
    "strings": ["b", "", "B", "é", "nan"],
    "dates": [datetime.date(2024, 1, day) for day in (3, 1, 2)],
    "times": [datetime.datetime(2024, 1, 1, microsecond=count) for count in (1, 0, 2)],
    "durations": [datetime.timedelta(count) for count in (1, 0, -1)],
    "booleans": [True, False],
    "integers": [2**53 + 1, 2**53, -1],
    "floats": [0.5, 0.0, -0.0, float("inf")],
    "decimals": [decimal.Decimal("0.1"), decimal.Decimal("0.2")],
    "bytes": [b"a", b"b"],
}
COLUMNS = {
    "list": list,
    "tuple": tuple,
    "objects": lambda labels: np.array(labels, object),
    "pandas objects": lambda labels: pd.Series(labels, dtype=object),
    "pandas array": pd.array,
    "pandas index": lambda labels: pd.Index(pd.array(labels)),
    "pandas categorical": lambda labels: pd.Categorical(pd.array(labels), ordered=True),
    "pandas arrow": lambda labels: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(labels))),
    "polars": pl.Series,
    "polars objects": lambda labels: pl.Series(labels, dtype=pl.Object),
    "narwhals": lambda labels: nw.from_native(pl.Series(labels), series_only=True),
    "arrow": lambda labels: pa.array([None, *labels])[1:],
    "arrow chunks": lambda labels: pa.chunked_array([pa.array(labels)[:3], pa.array(labels)[3:]]),
    "arrow dictionaries": lambda labels: pa.chunked_array(
        [part.dictionary_encode(null_encoding="encode") for part in (pa.array(labels)[:3], pa.array(labels)[3:])]
    ),
    "arrow runs": lambda labels: pc.run_end_encode(pa.array(labels)),
}


def assert_groups_like(column, labels):
    keys = group_keys(column)
    assert (keys.dtype, np.ma.isMaskedArray(keys)) == (np.int64, None in labels)
    codes = keys.tolist()
    assert [code is None for code in codes] == [label is None for label in labels]
    assert [[a == b for a in codes] for b in codes] == [[a == b for a in labels] for b in labels]


@pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
def test_equal_labels_and_no_others_get_equal_codes(make):
    rng = np.random.default_rng(0)
    for choices in LABELS.values():
        for pool in (choices, [*choices, None]):
            labels = [pool[position] for position in rng.integers(0, len(pool), 30)]
            assert_groups_like(make(labels), labels)


@pytest.mark.parametrize(
    "column",
    [
        ["a", NAN, "b", "a"],
        ["a", pd.NA, 1, "a"],
        [pd.Timestamp(1), pd.NaT, pd.Timestamp(2), pd.Timestamp(1)],
        [(1, "a"), None, (1, "b"), (1, "a")],
        np.ma.array(["a", "a", "b", "a"], mask=[0, 1, 0, 0]),
        np.array(["a", None, "b", "a"], np.dtypes.StringDType(na_object=None)),
        np.array(["2024-01-01", "NaT", "2024-01-02", "2024-01-01"], "datetime64[ns]"),
        np.array([1, NAN, 2, 1]),
        pd.Series(["a", None, "b", "a"]),
        pd.to_datetime(["2024-01-01", None, "2024-01-02", "2024-01-01"], utc=True),
        pd.PeriodIndex(["2024-01", None, "2024-02", "2024-01"], freq="M"),
        pa.array(pd.Series(pd.PeriodIndex(["2024-01", None, "2024-02", "2024-01"], freq="M"))),
        pd.cut([1, 99, 7, 2], [0, 5, 10]),
        pd.MultiIndex.from_arrays([["a", "a", "a", "a"], [1, None, 2, 1]]),
        pd.DataFrame({"x": ["a", None, "b", "a"], "y": [1, 1, 1, 1]}),
        pl.DataFrame({"x": ["a", "b", "b", "a"], "y": [2, None, 1, 2]}),
        pa.table({"x": ["a", "b", "a", "a"], "y": [True, None, False, True]}),
        pl.Series(["a", None, "b", "a"], dtype=pl.Categorical),
        pl.Series(["a", None, "b", "a"], dtype=pl.Enum(["b", "c", "a"])),
        pl.Series([1, NAN, 2, 1], dtype=pl.Float32),
        pa.array([1, NAN, 2, 1]),
        pa.array(["a", None, "b", "a"], pa.string_view()),
        pa.DictionaryArray.from_arrays(pa.array([0, None, 1, 2], pa.uint8()), ["a", "b", "a"]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_each_kind_of_missing_label_is_masked(column):
    assert_groups_like(column, ["a", None, "b", "a"])


def test_columns_with_no_labels():
    for column in (
        [],
        np.array([], str),
        pd.Series([], dtype=str),
        pl.Series([], dtype=str),
        pa.chunked_array([], "str"),
    ):
        assert_groups_like(column, [])
    for column in ([None], pd.Series([None]), pl.Series([None]), pl.Series([None], dtype=str), pa.nulls(1)):
        assert_groups_like(column, [None])


@pytest.mark.parametrize("make", [list, pd.Series, pl.Series, pa.array])
def test_lists_are_not_labels(make):
    with pytest.raises(td.DTypeError, match="to group by several columns, pass them as a data frame"):
        group_keys(make([["a"], ["b"]]))
