"""Read and write tables without a service."""

import csv
import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from tensord.spec import wire
from tensord.spec.tables.options import Budget, TableOptions
from tensord.spec.tables.reading import read_table
from tensord.spec.tables.results import result_columns
from tensord.spec.tables.writing import table_chunks

BUDGET = Budget(1 << 25, "--the-limit")


def read(text, columns=None, *, format=wire.CSV, budget=BUDGET, **options):
    data = text if isinstance(text, bytes) else text.encode()
    return read_table(data, format, TableOptions(columns, **options), budget)


def encoded(table, outputs, format, dim=0):
    return b"".join(table_chunks(result_columns("cummin", outputs, dim, table), format))


def written(table, outputs, dim=0):
    """The rows of the CSV file that these outputs make."""
    return list(csv.reader(io.StringIO(encoded(table, outputs, wire.CSV, dim).decode(), newline="")))


def saved(write):
    """The bytes that a function writes to a file."""
    write(file := io.BytesIO())
    return file.getvalue()


def as_arrow(table, new=pa.ipc.new_file, **options):
    def write(file):
        with new(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=max(len(table) // 2, 1))

    return saved(write)


def as_parquet(table, **options):
    return saved(lambda file: pq.write_table(table, file, **options))


def as_xlsx(**sheets):
    """A workbook with these lists of rows."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return saved(workbook.save)


def passed_on(table):
    """The columns of a Parquet file that has the table's own numbers as the result."""
    return pq.read_table(io.BytesIO(encoded(table, {"out": table.data}, wire.PARQUET)))
