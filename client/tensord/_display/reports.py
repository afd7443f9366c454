"""Display a mode's report as tables. A report is recognized by its structure, since a caller may give a mode any id."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tensord._display.blocks import (
    Block,
    Heading,
    KeyValues,
    TextTable,
    byte_size,
    format_list,
    format_ms,
)
from tensord._display.steps import dtype_of, layout_of, step_cells
from tensord.spec.errors import format_count

_TRACE_COLUMNS = ("#", "op", "inputs", "outputs", "dispatch", "kernel", "path", "casts", "worker", "xla", "source")
_PROFILE_COLUMNS = ("op", "count", "time", "share", "read", "written", "allocated")
_MAX_CELL_LENGTH, _MAX_TENSORS = 300, 6


def report_blocks(name: str, report: Any) -> list[Block]:
    # A plug-in's report may only resemble a built-in one, and then gets the generic display.
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        match report:
            case [{"op": _, "inputs": _, "outputs": _}, *_]:
                return [Heading(name, format_count(len(report), "op")), _trace(report)]
            case {"ops": dict(ops), "traceEvents": _} if ops:
                return _profile(name, ops)
    if report in ([], {}):
        return [Heading(name, "nothing to report")]
    return [Heading(name), *_generic_report(report if isinstance(report, dict) else {"": report})]


def _trace(entries: Sequence[Mapping[str, Any]]) -> TextTable:
    def format_type(tensor: Mapping[str, Any]) -> str:
        return f"{dtype_of(tensor)}{format_list(tensor['shape'])} {layout_of(tensor)}".rstrip()

    def describe(tensors: Mapping[str, Any]) -> list[str]:
        lines = [
            f"{name}: {format_type(x)}"
            for name, item in tensors.items()
            for x in (item if isinstance(item, list) else [item])
        ]
        return lines if len(lines) <= _MAX_TENSORS else [*lines[:3], f"and {len(lines) - 3:,} more"]

    records = []
    # Number the entries anew, since `step` counts within one request and a block may span several.
    for number, entry in enumerate(entries):
        pairs = itertools.zip_longest(describe(entry["inputs"]), describe(entry["outputs"]), fillvalue="")
        first, *others = [{"inputs": input_text, "outputs": output_text} for input_text, output_text in pairs] or [{}]
        notes = {field: _cell(entry.get(field, "")) for field in ("kernel", "path", "worker", "xla")}
        records += [{"#": str(number), **step_cells(entry), **notes, **first}, *others]
    return TextTable.from_records(_TRACE_COLUMNS, records, ["#"])


def _profile(name: str, ops: Mapping[str, Mapping[str, Any]]) -> list[Block]:
    count, seconds = (sum(totals[field] for totals in ops.values()) for field in ("count", "seconds"))
    rows = [
        [
            op,
            f"{totals['count']:,}",
            format_ms(totals["seconds"]),
            f"{totals['seconds'] / (seconds or 1):.0%}",
            *[byte_size(totals[f"{kind}_bytes"]) for kind in ("input", "output", "allocated")],
        ]
        for op, totals in sorted(ops.items(), key=lambda item: -item[1]["seconds"])
    ]
    return [
        Heading(name, f"{format_count(count, 'op')} in {format_ms(seconds)}"),
        TextTable(_PROFILE_COLUMNS, rows, _PROFILE_COLUMNS[1:]),
    ]


def _generic_report(report: Mapping[str, Any]) -> list[Block]:
    """Display each list of records as a table, and everything else as key-value pairs."""
    pairs: list[tuple[str, str]] = []
    tables: list[Block] = []
    for name, item in report.items():
        if isinstance(item, list) and item and all(isinstance(record, dict) and record for record in item):
            records = [{field: _cell(value) for field, value in record.items()} for record in item]
            fields = list(dict.fromkeys(field for record in records for field in record))
            tables += [Heading("", name)] if name else []
            tables.append(TextTable.from_records(fields, records))
        else:
            pairs.append((name, _cell(item)))
    return [KeyValues(pairs), *tables]


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_CELL_LENGTH else text[:_MAX_CELL_LENGTH] + "..."
