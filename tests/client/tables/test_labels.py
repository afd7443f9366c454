"""`td.to_frame`. The references are what pandas and Polars compute for the same frame."""

import datetime

import ml_dtypes
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest
from pandas.testing import assert_extension_array_equal, assert_frame_equal, assert_series_equal

import tensord as td

pytestmark = pytest.mark.usefixtures("service")

BIG = 2**53 + 1
NAN = float("nan")
DAYS = pd.date_range("2024-01-01", periods=4, tz="UTC", name="day")
PRICES = pd.DataFrame({"a": [3.0, NAN, 1.0, 2.0], "b": [5.0, 6.0, 4.0, NAN], "c": [9.0, 7.0, 8.0, 1.0]}, DAYS)
WITHOUT_INDEX = {"polars": pl.DataFrame, "arrow table": pa.table, "arrow batch": pa.record_batch}
without_index = pytest.mark.parametrize("make", WITHOUT_INDEX.values(), ids=WITHOUT_INDEX)


def assert_same(result, expected):
    assert type(result) is type(expected)
    if isinstance(expected, pl.DataFrame):
        polars.testing.assert_frame_equal(result, expected, check_exact=True)
    elif isinstance(expected, pl.Series):
        polars.testing.assert_series_equal(result, expected, check_exact=True)
    else:
        assert result.equals(expected), (result, expected)


@pytest.mark.parametrize(
    "names",
    [
        pd.Index(["a", "b", "c"], name="ticker"),
        pd.Index(["a", "a", "b"]),
        pd.Index([2, None, (1, "x")]),
        pd.RangeIndex(3),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["ticker", "lot"]),
    ],
    ids=["named", "repeated", "not text", "range", "levels"],
)
@pytest.mark.parametrize(
    "index", [DAYS, pd.MultiIndex.from_arrays([list("xxyy"), [1, 1, 2, 0]])], ids=["days", "levels"]
)
def test_results_of_each_shape_are_labelled_as_pandas_labels_its_own(names, index):
    frame = PRICES.set_axis(names, axis=1).set_axis(index)
    assert_frame_equal(td.to_frame(td.cummin(frame, 0).values, like=frame), frame.cummin())
    assert_series_equal(td.to_frame(td.mean(frame, axis=0), like=frame), frame.mean())
    assert_series_equal(td.to_frame(td.max(frame, axis=1), like=frame), frame.max(axis=1))
    assert_frame_equal(td.to_frame(frame.corr().to_numpy(), like=frame), frame.corr())

    by_column, by_row = (td.sum(frame, axis=axis, keepdims=True) for axis in (0, 1))
    assert_frame_equal(td.to_frame(by_column, like=frame), frame.sum().to_frame().T)
    assert_frame_equal(td.to_frame(by_row, like=frame), frame.sum(axis=1).to_frame("value"))


@without_index
def test_results_of_each_shape_in_a_library_without_an_index(make):
    frame = make({"a": [BIG + 2, None, BIG], "b": [1, 2, 0]})
    for tensor, columns in [
        (td.cummin(frame, 0).values, {"a": [BIG + 2, None, BIG], "b": [1, 1, 0]}),
        (td.min(frame, axis=0), {"a": [BIG], "b": [0]}),
        (td.min(frame, axis=0, keepdims=True), {"a": [BIG], "b": [0]}),
        (td.max(frame, axis=1, keepdims=True), {"value": [BIG + 2, 2, BIG]}),
        (np.array([[1, 0.5], [0.25, 1]]), {"a": [1.0, 0.25], "b": [0.5, 1]}),
    ]:
        assert_same(td.to_frame(tensor, like=frame), make(columns))
    assert_same(td.to_frame(td.max(frame, axis=1), like=frame), make({"value": [BIG + 2, 2, BIG]})["value"])


@pytest.mark.parametrize("dtype", ["float32", "Float32", "Int64", "UInt8", "int64[pyarrow]", "double[pyarrow]"])
def test_pandas_keeps_its_kind_of_dtype(dtype):
    frame = PRICES.astype(dtype)
    assert_frame_equal(td.to_frame(td.cummax(frame, 0).values, like=frame), frame.cummax())
    assert_series_equal(td.to_frame(td.min(frame, axis=0), like=frame), frame.min())
    for name in frame:
        assert_series_equal(td.to_frame(td.cummax(frame[name], 0).values, like=frame[name]), frame[name].cummax())


@pytest.mark.parametrize(
    ("values", "dtype", "nullable"),
    [
        ([BIG, None, -(2**63)], "int64", "Int64"),
        ([2**64 - 1, 0, None], "uint64", "UInt64"),
        ([None, True, False], "bool", "boolean"),
    ],
)
def test_integers_and_booleans_with_missing_values_do_not_become_floats(values, dtype, nullable):
    tensor, floats = td.asarray(values, dtype=dtype), [0.5, 1.5, 2.5]
    expected, arrow = pd.Series(values, list("xyz"), nullable, "n"), pa.array(values, dtype)
    assert_series_equal(td.to_frame(tensor, like=pd.Series(floats, list("xyz"), name="n")), expected)
    assert_series_equal(td.to_frame(tensor, like=pd.Index(list("xyz"))), expected.rename(None))
    assert_extension_array_equal(td.to_frame(tensor, like=pd.array(floats)), expected.array)
    assert_same(td.to_frame(tensor, like=pl.Series("n", floats)), pl.Series("n", arrow))
    assert_same(td.to_frame(tensor, like=pa.array(floats)), arrow)
    assert_same(td.to_frame(tensor, like=pa.chunked_array([floats[:1], floats[1:]])), pa.chunked_array([arrow]))


def test_only_the_pandas_columns_that_miss_a_value_become_nullable():
    at = td.to_frame(td.cummin(PRICES, 0).indices, like=PRICES)
    expected = {"a": pd.array([0, None, 2, 2]), "b": pd.array([0, 0, 2, None]), "c": [0, 1, 1, 3]}
    assert_frame_equal(at, pd.DataFrame(expected, DAYS))


def test_a_computed_nan_is_missing_only_in_pandas():
    values = np.ma.array([NAN, 1.0, 2.0], mask=[0, 0, 1])
    for dtype in ("float64", "Float64", "double[pyarrow]"):
        assert td.to_frame(values, like=pd.Series([1, 2, 3], dtype=dtype)).isna().tolist() == [True, False, True]
    assert_same(td.to_frame(values, like=pl.Series([1, 2, 3])), pl.Series([NAN, 1.0, None]))
    assert td.to_frame(values, like=pa.array([1, 2, 3])).is_null().to_pylist() == [False, False, True]


def test_the_columns_of_a_pandas_frame_that_are_not_numbers_stay_in_place():
    frame = PRICES.assign(up=True, ticker=pd.Categorical(list("xyxy")), note=pd.Series(list("pqrs"), DAYS, object))
    frame = frame[["ticker", "a", "up", "b", "note", "c"]].set_axis([7, 7, 1, 2])
    numbers = frame.select_dtypes("number")
    expected = frame.assign(**numbers.cumsum())
    assert_frame_equal(td.to_frame(td.cumsum(numbers, 0), like=frame), expected)
    assert_series_equal(td.to_frame(td.mean(numbers, axis=0), like=frame), numbers.mean())
    assert_frame_equal(td.to_frame(numbers.corr().to_numpy(), like=frame), numbers.corr())

    with_flags = td.cumsum(frame.drop(columns=["ticker", "note"]), 0)
    assert_frame_equal(td.to_frame(with_flags, like=frame), expected.assign(up=[1.0, 2.0, 3.0, 4.0]))


def test_a_column_of_text_does_not_make_a_frame_square():
    frame = PRICES.assign(ticker="x")
    assert_series_equal(td.to_frame(td.sum(PRICES, axis=1), like=frame), PRICES.sum(axis=1))
    encoded = PRICES.assign(ticker=0.0)
    assert_frame_equal(td.to_frame(td.cumsum(encoded, 0), like=frame), encoded.cumsum())


@without_index
def test_the_other_libraries_keep_such_columns_too(make):
    days = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
    frame = make({"day": days, "": [2, None, 1], "ticker": ["x", None, "y"], "b": [1, 2, 3]})
    numbers = make({"": [2, None, 1], "b": [1, 2, 3]})
    expected = make({"day": days, "": [2, None, 3], "ticker": ["x", None, "y"], "b": [1, 3, 6]})
    assert_same(td.to_frame(td.cumsum(numbers, 0), like=frame), expected)
    assert_same(td.to_frame(td.sum(numbers, axis=0), like=frame), make({"": [3], "b": [6]}))


def test_an_arrow_table_keeps_repeated_names_and_the_index_of_pandas():
    table = pa.table([[1, 2], [3, 4]], names=["a", "a"])
    assert_same(td.to_frame(td.cumsum(table, 0), like=table), pa.table([[1, 3], [3, 7]], names=["a", "a"]))

    table = pa.Table.from_pandas(PRICES.astype("Int64"))
    halves = td.to_frame(td.asarray(table) / 2, like=table)
    assert_frame_equal(halves.to_pandas(), PRICES / 2, check_freq=False)
    assert td.to_frame(td.max(table, axis=0), like=table).to_pylist() == [PRICES.max().to_dict()]


def test_a_square_frame_takes_a_vector_for_its_columns_and_a_matrix_for_itself():
    frame = PRICES[:3]
    assert_series_equal(td.to_frame(td.sum(frame, axis=0), like=frame), frame.sum())
    assert_frame_equal(td.to_frame(td.cumsum(frame, 0), like=frame), frame.cumsum())
    assert_series_equal(td.to_frame(td.sum(frame, axis=1), like=frame.index), frame.sum(axis=1))
    assert_frame_equal(td.to_frame(frame.corr().to_numpy(), like=frame.head(0)), frame.corr())


@pytest.mark.parametrize(
    "like",
    [
        pl.Series("n", [[BIG, None], [1, 2]], pl.Array(pl.Int64, 2)),
        pl.Series("n", np.arange(12).reshape(2, 3, 2)),
        pa.array([[[BIG, None]], [[1, 2]]], pa.list_(pa.list_(pa.int64(), 2), 1)),
        pd.Series([[BIG, None], [1, 2]], dtype=pd.ArrowDtype(pa.list_(pa.int64(), 2))),
        PRICES[:0],
        PRICES[[]],
        pl.DataFrame(schema={"a": pl.Int8}),
        pa.table({"a": pa.array([], pa.int8())}),
        pd.Series([1j, NAN]),
    ],
    ids=lambda like: type(like).__name__,
)
def test_fixed_size_lists_empty_frames_and_complex_numbers_come_back_as_they_went(like):
    assert_same(td.to_frame(td.asarray(like), like=like), like)


def test_a_narwhals_frame_comes_back_wrapped():
    frame = nw.from_native(PRICES)
    assert_frame_equal(td.to_frame(td.cumsum(frame, 0), like=frame).to_native(), PRICES.cumsum())


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, ">f8"])
def test_an_array_of_any_floating_dtype_gives_its_values(dtype):
    array = np.ma.array(np.array([0.5, 1, 2], dtype), mask=[0, 1, 0], fill_value=0)
    for like in (pd.Series([1, 2, 3]), pd.Series([1, 2, 3], dtype="Int8"), pl.Series([1, 2, 3]), pa.array([1, 2, 3])):
        assert td.asarray(td.to_frame(array, like=like)).tolist() == [0.5, None, 2]


def test_the_result_shares_nothing_with_the_array_or_with_like():
    array, frame = np.zeros(4), PRICES.copy()
    results = [td.to_frame(array, like=like) for like in (frame["a"], frame, pl.Series(range(4)), pa.array(range(4)))]
    array[:] = 1
    assert all(not np.asarray(result).any() for result in results)
    results[1].index.name = "other"
    assert frame.index.name == "day"


@pytest.mark.parametrize(
    ("tensor", "like", "message"),
    [
        (np.zeros((3, 3, 1)), PRICES, r"shape \(3, 3, 1\), but like has 4 rows and 3 columns; the shapes that fit are"),
        (np.zeros((4, 2)), PRICES.assign(t="x"), r"4 columns, 3 of them numeric; the shapes that fit are \(4, 3\), "),
        (np.zeros(()), PRICES, r"shape \(\)"),
        (np.zeros(3), PRICES["a"], r"shape \(3,\), but like is a series of shape \(4,\)"),
        (np.zeros((4, 2)), pl.Series(range(4)), "a series of shape"),
        (np.zeros(2), [1, 2], "like is a list, but should be a data frame or a series"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(tensor, like, message):
    with pytest.raises(td.InvalidArgumentError, match=f"to_frame: .*{message}"):
        td.to_frame(tensor, like=like)


def test_other_mistakes_say_what_to_do():
    with pytest.raises(td.InvalidArgumentError, match=r"not values and indices; pass its \.values"):
        td.to_frame(td.cummin(PRICES, 0), like=PRICES)
    with pytest.raises(td.DTypeError, match="collect"):
        td.to_frame([1], like=pl.LazyFrame({"a": [1]}))
    with pytest.raises(td.DTypeError, match="polars has no complex numbers"):
        td.to_frame([1j], like=pl.Series([1]))
