"""Parquet and Arrow IPC: the types of their columns, and the limit on what they expand to."""

import base64
import math
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensord as td
from tensord.spec import wire
from tensord.spec.tables.options import Budget
from tests.support.tables import as_arrow, as_parquet, passed_on, read, saved, written

POOLS = []  # A pool must outlive the buffers that an exception may still hold.
BERLIN = ZoneInfo("Europe/Berlin")
SAVERS = {wire.PARQUET: as_parquet, wire.ARROW_FILE: as_arrow}


@pytest.fixture(params=SAVERS)
def load(request):
    def call(table, *columns, **options):
        table = pa.Table.from_pandas(table) if isinstance(table, pd.DataFrame) else pa.table(table)
        return read(SAVERS[request.param](table), *columns, format=request.param, **options)

    return call


@pytest.mark.parametrize(
    ("column", "dtype", "expected"),
    [
        (pa.array([-3, None], pa.int8()), "int64", [-3, None]),
        (pa.array([2**63 - 1, None], pa.uint64()), "int64", [2**63 - 1, None]),
        (pa.array([0.5, math.nan], pa.float16()), "float32", [0.5, None]),
        (pa.array([math.inf, None], pa.float32()), "float32", [math.inf, None]),
        (pa.array([None, None], pa.float64()), "float64", [None, None]),
        (pa.array([Decimal("1.234"), Decimal("-0.1")], pa.decimal128(9, 3)), "float64", [1.234, -0.1]),
        (pa.array([Decimal(0), Decimal("19.99")], pa.decimal256(60, 30)), "float64", [0, 19.99]),
        (pa.array([Decimal(2**53 + 1), None], pa.decimal128(38, 0)), "int64", [2**53 + 1, None]),
        (pa.array(["1,5 kg", None]), "float64", [1.5, None]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_numbers_of_each_type_are_read_exactly(load, column, dtype, expected):
    data = load({"x": column}).data
    assert (data.dtype, data[:, 0].tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": pa.array([1, 2**63], pa.uint64())}, "record 2, column 'a': '9223372036854775808' does not fit int64"),
        ({"a": [1, 2**53 + 1], "b": [0.5, 1]}, "record 2, column 'a': '9007199254740993' would be rounded"),
        ({"a": pa.array([], pa.int8())}, "no rows"),
        ({"who": ["a", "b", "Total"], "n": [1, 2, 3]}, "row of totals"),
    ],
)
def test_what_would_be_misread_is_refused(load, columns, message):
    with pytest.raises(td.MalformedDataError, match=message):
        load(columns)


@pytest.mark.parametrize(
    ("column", "reason", "texts"),
    [
        (pa.array([date(2024, 1, 2), None]), "dates", ["2024-01-02", ""]),
        (pa.array([datetime(2024, 1, 2), None], pa.timestamp("ns")), "dates", ["2024-01-02", ""]),
        (
            pa.array([datetime(2024, 1, 2), datetime(2024, 1, 2, 0, 0, 0, 5000)]),
            "dates",
            ["2024-01-02 00:00:00.000", "2024-01-02 00:00:00.005"],
        ),
        (
            pa.array([datetime(2024, 3, 31, 1, tzinfo=BERLIN), datetime(2024, 3, 31, 3, tzinfo=BERLIN)]),
            "dates",
            ["2024-03-31 01:00:00+0100", "2024-03-31 03:00:00+0200"],
        ),
        (pa.array([time(9, 30), None]), "dates", ["09:30:00", ""]),
        (pa.array([timedelta(seconds=5), None], pa.duration("ms")), "values of type duration[ms]", ["5000 ms", ""]),
        (pa.array([True, None]), "booleans", ["true", ""]),
        (pa.array(["7203", "9984"], pa.large_string()), "numbers stored as text", ["7203", "9984"]),
        (pa.array([" a ", None], pa.large_string()), "text", [" a ", ""]),
        (pa.array([[1, 2], None], pa.list_(pa.field("element", pa.int8()))), "values of type list", ["[1, 2]", ""]),
        (pa.array([b"\xff", None], pa.large_binary()), "values of type large_binary", ["ff", ""]),
        (pa.nulls(2), "empty", ["", ""]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_other_columns_pass_through_with_their_types_or_as_text(load, column, reason, texts):
    table = load({"other": column, "x": [1, 2]})
    assert (table.scanned, table.reasons["other"][: len(reason)]) == (["x"], reason)
    assert [row[0] for row in written(table, {"out": table.data})[1:]] == texts
    assert passed_on(table)["other"].combine_chunks().equals(column)


def test_categories_stay_categories_and_can_name_groups(load):
    frame = pd.DataFrame({"size": pd.Categorical(["L", None, "S", "L"], ["S", "L"], ordered=True), "x": [1, 2, 3, 4]})
    table = load(frame, by=["size"])
    assert table.groups.keys().tolist() == [0, None, 1, 0]
    pd.testing.assert_series_equal(passed_on(table).to_pandas()["size"], frame["size"])


def test_text_and_booleans_are_scanned_if_they_are_named(load):
    assert load({"a": ["1.5", "NA"], "b": [True, False]}, ["a", "b"]).data.tolist() == [[1.5, 1], [None, 0]]
    with pytest.raises(td.MalformedDataError, match="is not a number, but has the type date32"):
        load({"a": [date(2024, 1, 2)]}, ["a"])


@pytest.mark.parametrize(
    ("index", "labels"),
    [
        (pd.RangeIndex(3), {}),
        (pd.Index([7, 3, 9]), {"column_1": ["7", "3", "9"]}),
        (pd.Index([0.5, 1.0, 4.0], name="depth"), {"depth": ["0.5", "1.0", "4.0"]}),
        (pd.RangeIndex(10, 16, 2, name="step"), {"step": ["10", "12", "14"]}),
        (pd.date_range("2024-01-30", periods=3), {"column_1": ["2024-01-30", "2024-01-31", "2024-02-01"]}),
        (pd.period_range("2023Q4", periods=3, freq="Q", name="q"), {"q": ["2023-10-01", "2024-01-01", "2024-04-01"]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_pandas_index_labels_the_rows_and_is_not_scanned(load, index, labels):
    table = load(pd.DataFrame({"x": [1, 2, 3]}, index))
    assert (table.scanned, {name: list(cells) for name, cells in table.other_columns.items()}) == (["x"], labels)


def test_typed_dates_that_run_newest_first_get_a_warning(load):
    table = load({"when": [date(2024, 1, day) for day in (3, 2, 1)], "x": [1, 2, 3]})
    assert "sort the rows by date" in table.report("rolling_min", {})["warnings"][0]


ZEROS = pa.table({"x": np.zeros(1 << 18)})
ONE_STRING = pa.DictionaryArray.from_arrays(np.zeros(4096, np.int8), ["x" * (1 << 20)])
LONG_STRINGS = ONE_STRING[:64]


def in_one_list(values):
    return pa.table({"l": pa.ListArray.from_arrays([0, len(values)], values)})


BOMBS = {
    "one long list in Parquet": (wire.PARQUET, lambda: as_parquet(in_one_list(pa.array(np.zeros(1 << 20, np.int8))))),
    "a repeated string in a list in Parquet": (
        wire.PARQUET,
        lambda: as_parquet(in_one_list(LONG_STRINGS), store_schema=False),
    ),
    "shared prefixes in Parquet": (
        wire.PARQUET,
        lambda: as_parquet(
            pa.table({"s": ["x" * 10_000] * 4096}), use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
        ),
    ),
    "a list of nulls": (
        wire.ARROW_FILE,
        lambda: as_arrow(in_one_list(pa.NullArray.from_buffers(pa.null(), 1 << 30, [None]))),
    ),
    "runs in a list": (
        wire.ARROW_FILE,
        lambda: as_arrow(in_one_list(pa.RunEndEncodedArray.from_arrays([4096], ["x" * 4096]))),
    ),
    "a dictionary in a struct": (
        wire.ARROW_FILE,
        lambda: as_arrow(pa.table({"s": pa.StructArray.from_arrays([LONG_STRINGS], ["a"])})),
    ),
    "one long list in a dictionary": (
        wire.ARROW_FILE,
        lambda: as_arrow(pa.table({"d": pa.DictionaryArray.from_arrays([0] * 500, [[0] * 2000] + [[]] * 2000)})),
    ),
    "list views": (
        wire.ARROW_FILE,
        lambda: as_arrow(pa.table({"v": pa.ListViewArray.from_arrays([0] * 2000, [2000] * 2000, [0] * 2000)})),
    ),
    "zeros in Parquet": (wire.PARQUET, lambda: as_parquet(ZEROS)),
    "a repeated string in Parquet": (
        wire.PARQUET,
        lambda: as_parquet(pa.table({"s": ONE_STRING[:64]}), store_schema=False),
    ),
    "a compressed file": (wire.ARROW_FILE, lambda: as_arrow(ZEROS, compression="zstd")),
    "a compressed stream": (wire.ARROW_STREAM, lambda: as_arrow(ZEROS, pa.ipc.new_stream, compression="lz4")),
    "a dictionary": (wire.ARROW_FILE, lambda: as_arrow(pa.table({"s": ONE_STRING}))),
    "string views": (
        wire.ARROW_FILE,
        lambda: as_arrow(
            pa.table({"s": pa.concat_arrays([pa.array(["x" * 4096], pa.string_view())] * 1024)}), compression="zstd"
        ),
    ),
    "nulls": (
        wire.ARROW_FILE,
        lambda: as_arrow(pa.table({"n": pa.NullArray.from_buffers(pa.null(), 1 << 30, [None])})),
    ),
    "runs": (
        wire.ARROW_FILE,
        lambda: as_arrow(pa.table({"r": pa.RunEndEncodedArray.from_arrays([4096], ["x" * 4096])})),
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_expands_past_the_limit_is_refused_before_it_does(name):
    format, save = BOMBS[name]
    data, reserved = save(), []
    with pytest.raises(td.TooLargeError, match="inflates to more than the limit of 2000000 bytes"):
        read(data, format=format, budget=Budget(2_000_000, "--flag", reserved.append))
    assert sum(reserved) < 2_000_000


@pytest.mark.parametrize(
    "name", ["one long list in Parquet", "a repeated string in a list in Parquet", "shared prefixes in Parquet"]
)
def test_parquet_is_not_expanded_to_find_its_size(name):
    assert_refused_in_little_memory(BOMBS[name][1]())


def assert_refused_in_little_memory(data):
    default = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(default))
    POOLS.append(pool)
    try:
        with pytest.raises(td.TooLargeError):
            read(data, format=wire.PARQUET, budget=Budget(2_000_000, "--flag"))
    finally:
        pa.set_memory_pool(default)
    assert pool.max_memory() < 8_000_000


@pytest.mark.parametrize("store_schema", [False, True])
def test_nested_strings_pass_through_from_several_row_groups(store_schema):
    columns = {
        "list": pa.array([["a", "b"], None, ["c", None]]),
        "views": pa.array([["a"], ["b"], None], pa.list_(pa.string_view())),
        "struct": pa.array([{"k": "a", "v": ["x"]}, {"k": "b", "v": []}, None]),
        "map": pa.array([[("a", "b")], [("c", "d")], None], pa.map_(pa.string(), pa.string())),
    }
    data = as_parquet(pa.table({**columns, "x": [1, 2, 3]}), row_group_size=1, store_schema=store_schema)
    found = passed_on(read(data, format=wire.PARQUET))
    assert {name: found[name].to_pylist() for name in columns} == {name: c.to_pylist() for name, c in columns.items()}


def test_damage_to_any_byte_of_a_parquet_footer_does_not_end_the_process():
    data = as_parquet(pa.table({"x": [1.5, None]}), store_schema=False)
    footer_size, refused = int.from_bytes(data[-8:-4], "little"), 0
    for position in range(len(data) - 8 - footer_size, len(data) - 8):
        try:
            read(data[:position] + b"\0" + data[position + 1 :], format=wire.PARQUET)
        except td.TensordError as error:
            refused += error.status < 500
    assert refused > 20


@pytest.mark.parametrize("in_struct", [False, True])
def test_null_rows_of_a_huge_fixed_size_list_are_refused_from_the_schema(in_struct):
    def schema(kind):
        return pa.schema({"x": pa.struct({"items": kind}) if in_struct else kind})

    def write(file):
        stored, claimed = schema(pa.list_(pa.int64())), schema(pa.list_(pa.int64(), 10_000))
        with pq.ParquetWriter(file, stored, store_schema=False) as writer:
            writer.write_table(pa.table([pa.nulls(1000, stored[0].type)], stored))
            writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(claimed.serialize())})

    assert_refused_in_little_memory(saved(write))
