"""Read a table from a request, write one as a reply, and report its notes and warnings in the reply's headers."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tensord.spec import wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, format_count, show
from tensord.spec.tables.options import Budget, TableOptions, asks_for_float64, split_names
from tensord.spec.wire.raw import Body
from tensord_service.api.codecs.queries import pop_flag
from tensord_service.engine.context import RequestContext

if TYPE_CHECKING:
    from tensord.spec.tables.table import Table

_SECONDS_PER_BYTE = 1e-9  # the work of reading or writing, for each byte of memory that it takes

# By default, nginx answers 502 if all the headers of a reply take more than 4096 bytes.
_TOTAL_BYTES = 3000
_LEFT_OUT_BYTES = 1500
_MAX_NAMES = 20  # in an error
_UNSAFE = re.compile(r"[^ -~]")
_SEE_JSON = "a reply in JSON has them all"


def table_budget(context: RequestContext) -> Budget:
    limit = context.engine.settings.max_inflated_size
    return Budget(limit, "the service's --max-inflated-size", partial(_reserve, context))


def read_table(
    body: memoryview,
    format: str,
    query: dict[str, str],
    budget: Budget,
    *,
    op_takes_dtype: bool = False,
    is_appended: bool = False,
    stored_columns: Sequence[str] = (),
) -> "Table":
    """Parse a table. The parameters that describe it are removed from `query`, except a `dtype` that the op takes."""
    from tensord.spec.tables import arrays, reading  # pyarrow is slow to import.

    skip = query.pop("skip", None)
    if skip is not None and not (skip.isdecimal() and len(skip) < 10):
        raise InvalidArgumentError(f"skip is {show(skip)}; use a number of lines")
    columns, by = (split_names(query.pop(name)) if name in query else None for name in ("columns", "by"))
    options = TableOptions(
        columns=columns,
        by=by,
        decimal=query.pop("decimal", None),
        delimiter=query.pop("delimiter", None),
        header=pop_flag(query, "header"),
        skip=None if skip is None else int(skip),
        sheet=query.pop("sheet", None),
        encoding=query.pop("encoding", None),
        dtype=query.get("dtype", query.get("arg.dtype")),
        is_appended=is_appended,
        stored_columns=stored_columns,
    )
    is_cast = not op_takes_dtype and asks_for_float64(query.pop("dtype", None))
    if format in wire.TYPED_TABLES:  # A large file that is hardly compressed is bounded by the body's own limit.
        budget = budget._replace(max_inflated_size=max(budget.max_inflated_size, 2 * len(body)))
    with arrays.releasing_memory():
        table = reading.read_table(body, format, options, budget)
    if is_cast:
        table.to_float64()
    return table


def check_appended_columns(report: Mapping[str, Any], width: int) -> None:
    """Raise an error that names a table's columns, unless as many were read as the stored tensor has."""
    if len(names := report["columns"]) == width:
        return
    read = ", ".join(map(show, names[:_MAX_NAMES])) + ", ..." * (len(names) > _MAX_NAMES)
    left_out = f", and {_describe_left_out(report['left_out'])}" if report["left_out"] else ""
    raise InvalidArgumentError(
        f"the stored tensor has {format_count(width, 'column')}, but the table gave {len(names)}: read {read}"
        f"{left_out}; name the columns to append, in the stored order, with columns="
    )


def write_table(
    context: RequestContext,
    format: str,
    op: str,
    outputs: Mapping[str, Array],
    dim: int = 0,
    table: "Table | None" = None,
    integers: Mapping[int, Array] | None = None,
) -> Body:
    """Encode outputs as a table. The arguments after `format` are those of `result_columns`."""
    from tensord.spec.tables import arrays, results, writing

    columns = results.result_columns(op, outputs, dim, table, integers)
    _reserve(context, writing.memory_to_write(columns, format))
    with arrays.releasing_memory():
        return Body.from_chunks(list(writing.table_chunks(columns, format)))


def _reserve(context: RequestContext, size: int) -> None:
    context.check()
    context.reserve_overhead(size, size * _SECONDS_PER_BYTE)


def table_headers(report: Mapping[str, Any], *, with_left_out: bool) -> list[tuple[bytes, bytes]]:
    """Return one header for each warning and note. They hold a user's text, so they are escaped and bounded."""
    notes = list(report["notes"])
    if with_left_out and report["left_out"]:
        notes.insert(0, _describe_left_out(report["left_out"]))
    lines = [(b"tensord-warning", text) for text in report["warnings"]] + [(b"tensord-note", text) for text in notes]

    headers, remaining = [], _TOTAL_BYTES
    for name, text in lines:
        value = _escape(text).encode()
        if (size := len(name) + len(value) + len(": \r\n")) <= remaining:
            headers.append((name, value))
            remaining -= size
    if omitted := len(lines) - len(headers):
        subject = "1 more note does" if omitted == 1 else f"{omitted} more notes do"
        headers.append((b"tensord-note", f"{subject} not fit the headers; {_SEE_JSON}".encode()))
    return headers


def _describe_left_out(reasons: Mapping[str, str]) -> str:
    items: list[str] = []
    remaining = _LEFT_OUT_BYTES
    for name, reason in reasons.items():
        item = _escape(f"{show(name)} ({reason})")
        if (remaining := remaining - len(item) - len(", ")) < 0:
            items.append(f"{format_count(len(reasons) - len(items), 'more column')}; {_SEE_JSON}")
            break
        items.append(item)
    return "left out " + ", ".join(items)


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def read_column_names(names: Any, x: Array) -> tuple[str, ...]:
    """Check the field `columns` of a safetensors body, in which the SDK sends the names of a data frame's columns."""
    are_texts = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not are_texts or (names and not x.shape[1:] == (len(names),) == (len(set(names)),)):
        raise InvalidArgumentError(f"columns must list a distinct name for each column of the shape {x.shape}")
    return tuple(names)


def in_stored_order(rows: Array, names: Sequence[str], stored_names: Sequence[str]) -> Array:
    """Return a data frame's rows with their columns in the stored order, or raise an error if the names differ."""
    positions = {name: position for position, name in enumerate(names)}
    if different := sorted(positions.keys() ^ set(stored_names)):
        where = "the rows" if different[0] in positions else "the stored tensor"
        raise InvalidArgumentError(
            f"the column {show(different[0])} is only in {where}; select the stored columns, "
            f"{show(list(stored_names))}, or pass an array to match them by position"
        )
    return rows[:, [positions[name] for name in stored_names]]
