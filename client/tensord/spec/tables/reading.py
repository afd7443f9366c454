"""Read a table in any format."""

from typing import Any

from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.tables.options import Budget, TableOptions
from tensord.spec.tables.readers import delimited, records, signatures, typed
from tensord.spec.tables.table import Table, make_table
from tensord.spec.wire.compression import inflate

# The options that only some formats take, with those formats and their description.
_LAYOUT_OPTIONS = {
    "delimiter": ((wire.CSV,), "a CSV file"),
    "encoding": (wire.TEXT_TABLES, "a CSV or JSON Lines file"),
    "header": ((wire.CSV, wire.XLSX), "a CSV or xlsx file"),
    "skip": ((wire.CSV, wire.XLSX), "a CSV or xlsx file"),
    "sheet": ((wire.XLSX,), "an xlsx file"),
}


def read_table(data: bytes | memoryview, format: str, options: TableOptions, budget: Budget) -> Table:
    """Read a table whose format is one of `wire.TABLES`."""
    if format == wire.GZIPPED_CSV:
        data, format = gunzip(data, budget), wire.CSV
    signatures.check_signature(data, format)
    _check_options(format, options)

    if format == wire.XLSX:
        from tensord.spec.tables.readers.xlsx import open_sheet  # It is slow to import.

        with open_sheet(data, options, budget) as cells:
            return make_table(cells, options, budget)
    if format == wire.CSV:
        cells = delimited.read_csv(data, options, budget)
    elif format == wire.JSON_LINES:
        cells = records.read_json_lines(data, options, budget)
    else:
        cells = typed.read_parquet(data, budget) if format == wire.PARQUET else typed.read_ipc(data, budget)
    return make_table(cells, options, budget)


def read_records(document: list[dict[str, Any]], options: TableOptions, budget: Budget) -> Table:
    """Read a table from a JSON list of records that has been parsed."""
    _check_options(wire.JSON, options)
    cells = records.read_records([(range(1, len(document) + 1), document)], "record", budget)
    return make_table(cells, options, budget)


def gunzip(data: bytes | memoryview, budget: Budget) -> memoryview:
    output = bytearray()
    for piece in inflate(data, "gzip"):
        budget.check_inflated_size(len(output) + len(piece))
        budget.reserve(len(piece))
        output += piece
    return memoryview(output)


def _check_options(format: str, options: TableOptions) -> None:
    for name, (formats, description) in _LAYOUT_OPTIONS.items():
        if getattr(options, name) is not None and format not in formats:
            raise InvalidArgumentError(f"--{name} is for {description}; leave it out")
