"""A table in another format than CSV, from its bytes to its report and to CSV. The first byte picks the format."""

import gzip
import io
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa

from tensord.spec import wire
from tests.fuzz.targets.table import check_table
from tests.support.tables import as_arrow, as_parquet, as_xlsx, read, saved

_FORMATS = [wire.PARQUET, wire.ARROW_FILE, wire.JSON_LINES, wire.GZIPPED_CSV, wire.XLSX]
_SHEET = "xl/worksheets/sheet1.xml"
_TABLE = pa.table(
    {
        "g": pa.array(["a", None, "a"]).dictionary_encode(),
        "when": [datetime(2024, 1, day, 9, tzinfo=UTC) for day in (3, 2, 1)],
        "date": [date(2024, 1, 1)] * 3,
        "x": [1.5, None, 2],
        "amount": [Decimal("1.50")] * 3,
        "tags": [["a"], [], None],
    }
)
_INDEXED = pd.DataFrame({"x": [1, 2]}, pd.period_range("2024-01", periods=2, freq="M", name="g"))
_ROWS = [["Title"], [], ["g", "date", "x"], ["a", date(2024, 1, 1), 1.5], ["b", date(2024, 1, 2), "2,5"]]
_WORKBOOK = zipfile.ZipFile(io.BytesIO(as_xlsx(A=_ROWS)))
SEEDS = [
    b"\0" + as_parquet(_TABLE, compression="none"),
    b"\5" + _INDEXED.to_parquet(),
    b"\6" + as_arrow(_TABLE),
    b"\1" + as_arrow(_TABLE, pa.ipc.new_stream, compression="lz4"),
    b"\1" + saved(_INDEXED.to_feather),
    b'\7{"g": "a", "x": 1.5, "date": "2024-01-02"}\n\n{"x": "NA", "g": null, "more": [1, {}]}\n',
    b"\3" + gzip.compress(b"g,x\na,1\n", mtime=0),
    b"\4" + _WORKBOOK.read(_SHEET),
]
WORDS = ["null", "1e999", '"\\ud800"', ' t="s"', ' t="e"', ' t="b"', "XFD1048576", "A0", "<v>9</v>", "<c>", "</row>"]


def _with_sheet(xml):
    """A checksum would catch any change to a workbook, so the input is only its sheet."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in _WORKBOOK.namelist():
            archive.writestr(name, xml if name == _SHEET else _WORKBOOK.read(name))
    return file.getvalue()


def check(data):
    is_grouped, choice = divmod(sum(data[:1]) % (2 * len(_FORMATS)), len(_FORMATS))
    format, content = _FORMATS[choice], data[1:]
    content = _with_sheet(content) if format == wire.XLSX else content
    check_table(read(content, format=format, by=["g"] if is_grouped else None))


def mutate(data, chance):
    """Overwrite a few bytes and keep the length, since these formats are full of offsets."""
    changed = bytearray(data)
    for _ in range(chance.randint(1, 3) if len(data) > 1 else 0):
        changed[chance.randrange(1, len(data))] = chance.choice([0, 255, chance.randrange(256), chance.choice(data)])
    return bytes(changed)
