"""A mode's report as tables. A report is known by its form, since a caller may give a mode any id."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tensord._display.blocks import Block, Facts, Heading, Sheet, byte_size, counted, duration, listed
from tensord._display.steps import dtype_of, layout_of, step_cells

_TRACE = ("#", "op", "inputs", "outputs", "dispatch", "kernel", "path", "casts", "worker", "xla", "source")
_PROFILE = ("op", "count", "time", "share", "read", "written", "allocated")
_LONGEST_CELL, _MOST_TENSORS = 300, 6


def report_blocks(name: str, report: Any) -> list[Block]:
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):  # a plug-in's may only look alike
        match report:
            case [{"op": _, "inputs": _, "outputs": _}, *_]:
                return [Heading(name, counted(len(report), "op")), _trace(report)]
            case {"ops": dict(ops), "traceEvents": _} if ops:
                return _profile(name, ops)
    if report in ([], {}):
        return [Heading(name, "nothing to report")]
    return [Heading(name), *_any_report(report if isinstance(report, dict) else {"": report})]


def _trace(entries: Sequence[Mapping[str, Any]]) -> Sheet:
    def typed(tensor: Mapping[str, Any]) -> str:
        return f"{dtype_of(tensor)}{listed(tensor['shape'])} {layout_of(tensor)}".rstrip()

    def described(tensors: Mapping[str, Any]) -> list[str]:
        lines = [
            f"{name}: {typed(x)}" for name, own in tensors.items() for x in (own if isinstance(own, list) else [own])
        ]
        return lines if len(lines) <= _MOST_TENSORS else [*lines[:3], f"and {len(lines) - 3:,} more"]

    records = []
    for number, entry in enumerate(entries):  # an entry's step counts within its request, and a block may span several
        pairs = itertools.zip_longest(described(entry["inputs"]), described(entry["outputs"]), fillvalue="")
        first, *others = [{"inputs": read, "outputs": made} for read, made in pairs] or [{}]
        notes = {field: _cell(entry.get(field, "")) for field in ("kernel", "path", "worker", "xla")}
        records += [{"#": str(number), **step_cells(entry), **notes, **first}, *others]
    return Sheet.of(_TRACE, records, ["#"])


def _profile(name: str, ops: Mapping[str, Mapping[str, Any]]) -> list[Block]:
    count, seconds = (sum(own[field] for own in ops.values()) for field in ("count", "seconds"))
    rows = [
        [
            op,
            f"{own['count']:,}",
            duration(own["seconds"]),
            f"{own['seconds'] / (seconds or 1):.0%}",
            *[byte_size(own[f"{kind}_bytes"]) for kind in ("input", "output", "allocated")],
        ]
        for op, own in sorted(ops.items(), key=lambda item: -item[1]["seconds"])
    ]
    return [Heading(name, f"{counted(count, 'op')} in {duration(seconds)}"), Sheet(_PROFILE, rows, _PROFILE[1:])]


def _any_report(report: Mapping[str, Any]) -> list[Block]:
    """Each list of records is a table, and all else a fact."""
    facts: list[tuple[str, str]] = []
    tables: list[Block] = []
    for name, item in report.items():
        if isinstance(item, list) and item and all(isinstance(record, dict) and record for record in item):
            records = [{field: _cell(value) for field, value in record.items()} for record in item]
            fields = list(dict.fromkeys(field for record in records for field in record))
            tables += [*[Heading("", name)] * bool(name), Sheet.of(fields, records)]
        else:
            facts.append((name, _cell(item)))
    return [Facts(facts), *tables]


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
