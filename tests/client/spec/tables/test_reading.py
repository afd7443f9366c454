"""One table, as pandas, Polars, pyarrow and the writers of workbooks save it in each format."""

import gzip
import subprocess
import sys
import tracemalloc
from datetime import date

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tensord as td
from tensord.spec import wire
from tensord.spec.tables.options import Budget
from tests.support.services import SEATTLE
from tests.support.tables import as_arrow, as_parquet, passed_on, read, saved, written

DAYS = [date(2024, 1, 2), date(2024, 1, 3), date(2024, 1, 4), date(2024, 1, 5)]
COLUMNS = {
    "date": DAYS,
    "city": ["São Paulo", "NA", 'a, "b"', "São Paulo"],
    "price": [1.234, None, -0.125, 1000.0],
    "units": [1200, 7, None, 24000],
}
ARROW, POLARS = pa.table(COLUMNS), pl.DataFrame(COLUMNS)
PANDAS = pd.DataFrame(COLUMNS).astype({"date": "datetime64[ns]", "units": "Int64"})
FILES = {
    "pandas CSV": (wire.CSV, lambda: PANDAS.to_csv(index=False)),
    "Polars CSV": (wire.CSV, POLARS.write_csv),
    "pandas gzip": (wire.GZIPPED_CSV, lambda: saved(lambda f: PANDAS.to_csv(f, index=False, compression="gzip"))),
    "two gzip members": (
        wire.GZIPPED_CSV,
        lambda: b"".join(map(gzip.compress, saved(POLARS.write_csv).splitlines(True))),
    ),
    "pandas Parquet": (wire.PARQUET, PANDAS.to_parquet),
    "pandas Parquet with an index": (wire.PARQUET, PANDAS.set_index(["date", "city"]).to_parquet),
    "pandas Parquet with categories": (wire.PARQUET, PANDAS.astype({"city": "category"}).to_parquet),
    "pandas Parquet with periods": (wire.PARQUET, PANDAS.set_index("date").to_period("D").to_parquet),
    "Polars Parquet": (wire.PARQUET, lambda: saved(POLARS.write_parquet)),
    "Parquet in row groups": (wire.PARQUET, lambda: as_parquet(ARROW, row_group_size=1, compression="zstd")),
    "Parquet without Arrow's schema": (wire.PARQUET, lambda: as_parquet(ARROW, store_schema=False)),
    "Parquet in deltas": (
        wire.PARQUET,
        lambda: as_parquet(ARROW, use_dictionary=False, column_encoding={"city": "DELTA_BYTE_ARRAY"}),
    ),
    "Spark's Parquet": (wire.PARQUET, lambda: PANDAS.to_parquet(flavor="spark")),
    "pandas Feather": (wire.ARROW_FILE, lambda: saved(PANDAS.to_feather)),
    "Polars IPC": (wire.ARROW_FILE, lambda: saved(POLARS.write_ipc)),
    "Polars IPC with categories": (
        wire.ARROW_FILE,
        lambda: saved(lambda f: POLARS.cast({"city": pl.Categorical}).write_ipc(f, compression="zstd")),
    ),
    "Polars stream": (wire.ARROW_STREAM, lambda: saved(lambda f: POLARS.write_ipc_stream(f, compression="lz4"))),
    "a stream that is called a file": (wire.ARROW_FILE, lambda: as_arrow(ARROW, pa.ipc.new_stream)),
    "pandas JSON Lines": (wire.JSON_LINES, lambda: PANDAS.to_json(orient="records", lines=True, date_format="iso")),
    "Polars JSON Lines": (wire.JSON_LINES, POLARS.write_ndjson),
    "openpyxl": (wire.XLSX, lambda: saved(lambda f: PANDAS.to_excel(f, index=False, engine="openpyxl"))),
    "XlsxWriter, away from the corner": (
        wire.XLSX,
        lambda: saved(lambda f: PANDAS.to_excel(f, index=False, engine="xlsxwriter", startrow=3, startcol=2)),
    ),
    "Polars xlsx": (wire.XLSX, lambda: saved(POLARS.write_excel)),
}


@pytest.mark.parametrize("name", FILES)
def test_each_way_to_save_a_table_gives_the_same_result(name):
    format, save = FILES[name]
    table = read(save(), format=format)
    assert table.data.tolist() == [[1.234, 1200], [None, 7], [-0.125, None], [1000, 24000]]
    assert (table.scanned, table.is_integer.tolist(), table.date) == (["price", "units"], [False, True], "date")

    header, *rows = written(table, {"out": table.data})
    assert header == ["date", "city", "price_cummin", "units_cummin"]
    assert [[row[0][:10], row[1]] for row in rows] == [[str(d), c] for d, c in zip(DAYS, COLUMNS["city"], strict=True)]
    typed = passed_on(table)
    assert [pd.Timestamp(day).date() for day in typed["date"].to_pylist()] == DAYS
    assert not pa.types.is_large_string(typed["date"].type)


@pytest.mark.parametrize("name", [name for name, (format, _) in FILES.items() if format not in wire.TEXT_TABLES][::3])
def test_a_file_that_is_cut_short_is_refused(name):
    format, save = FILES[name]
    with pytest.raises(td.MalformedDataError, match="not a valid"):
        read(save()[:-40], format=format)


@pytest.mark.parametrize("format", wire.TABLES)
@pytest.mark.parametrize("data", [b"", b"ARROW1", b"\xff" * 40])
def test_what_is_no_table_is_the_callers_error(format, data):
    with pytest.raises(td.MalformedDataError):
        read(data, format=format)


@pytest.mark.parametrize("format", [wire.CSV, wire.JSON_LINES])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Polars Parquet", "a Parquet file.*suffix .parquet"),
        ("Polars IPC", "an Arrow IPC file.*suffix .arrow"),
        ("Polars stream", "an Arrow IPC stream.*suffix .arrows"),
        ("openpyxl", "an xlsx workbook.*suffix .xlsx"),
        ("pandas gzip", "compressed with gzip.*add .gz"),
    ],
)
def test_a_binary_file_that_is_said_to_be_text_is_named(format, name, cause):
    with pytest.raises(td.MalformedDataError, match=cause):
        read(FILES[name][1](), format=format, encoding="latin-1")


def test_json_that_is_said_to_be_csv_is_named():
    with pytest.raises(td.MalformedDataError, match=r"JSON Lines, not CSV.*Content-Encoding: gzip"):
        read(gzip.compress(b'{"a": [1, 2, 3]}\r\n{"a": [4, 5, 6]}\r\n'), format=wire.GZIPPED_CSV)
    with pytest.raises(td.MalformedDataError, match="a JSON list, not CSV"):
        read(POLARS.write_json())


@pytest.mark.parametrize("text", ["PAR1,PK\n1,2\n", '{"rate": 5}\na,b\n1,2\n'])
def test_csv_that_starts_like_another_format_is_read(text):
    assert read(text).data.tolist() == [[1, 2]]


def varied_numbers(width):
    rows = [[f"{'-' * (i % 2)}{10 ** (i % 5)}.{10 ** (i % 3)}"] * width for i in range(30)]
    return pd.DataFrame(rows).add_prefix("c").to_csv(index=False)


@pytest.mark.full
@pytest.mark.parametrize(
    "text", [varied_numbers(300), "a, b\n" + '"1", "2"\n' * 100_000], ids=["wide", "spaces before quotes"]
)
def test_the_reserved_memory_covers_what_python_allocates(text):
    data, reserved = text.encode(), []
    read(data)
    tracemalloc.start()
    try:
        read(data, budget=Budget(1 << 30, "", reserved.append))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sum(reserved)


def test_gzip_is_stopped_at_the_limit():
    reserved = []
    with pytest.raises(td.TooLargeError, match="limit of 5000000 bytes; --flag raises it"):
        read(
            gzip.compress(b"1\n" * 500_000) * 500,
            format=wire.GZIPPED_CSV,
            budget=Budget(5_000_000, "--flag", reserved.append),
        )
    assert 0 < sum(reserved) <= 5_000_000


@pytest.mark.parametrize(
    ("format", "option", "message"),
    [
        (wire.CSV, {"sheet": "a"}, "--sheet is for an xlsx file"),
        (wire.PARQUET, {"skip": 1}, "--skip is for a CSV or xlsx file"),
        (wire.XLSX, {"encoding": "utf-16"}, "--encoding is for a CSV or JSON Lines file"),
    ],
)
def test_an_option_of_another_format_is_refused(format, option, message):
    with pytest.raises(td.InvalidArgumentError, match=message):
        read("a\n1\n", format=format, **option)


@pytest.mark.full
def test_pyarrow_is_imported_only_for_a_table_and_pandas_never():
    script = f"""
import sys, tensord._cli.commands, tensord_service.server
assert "pyarrow" not in sys.modules
from tensord.spec import wire
from tensord.spec.tables import options, reading, results, writing
data, format, budget = open({str(SEATTLE)!r}, "rb").read(), wire.CSV, options.Budget(1 << 30, "")
for next_format in (wire.PARQUET, wire.ARROW_FILE, wire.CSV):
    table = reading.read_table(data, format, options.TableOptions(by=["weather"]), budget)
    columns = results.result_columns("x", {{"out": table.data}}, 0, table)
    data, format = b"".join(writing.table_chunks(columns, next_format)), next_format
assert "pandas" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
