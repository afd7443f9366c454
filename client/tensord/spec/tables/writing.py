"""Write a result's columns as CSV, Parquet or Arrow IPC."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord.spec import missing, wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import NotAcceptableError
from tensord.spec.tables import arrays, numbers
from tensord.spec.tables.arrays import ArrowArray
from tensord.spec.tables.labels import Labels
from tensord.spec.tables.results import ResultColumn

_BLOCK_CELLS, _MIN_BLOCK_ROWS = 1 << 18, 256
_FORMULA_STARTS = b"=+-@\t\r"
_NUMBER_TEXT_BYTES = 25  # the longest float64, and a comma
_COLUMN_BYTES = 4096


def table_chunks(columns: Sequence[ResultColumn], format: str, threads: int = 1) -> Iterator[bytes]:
    """Yield the bytes of a table in one of `wire.WRITTEN_TABLES`. CSV is formatted on this many threads."""
    if format == wire.CSV:
        yield from _csv_chunks(columns, threads)
        return
    table = pa.Table.from_arrays([column.to_arrow() for column in columns], [column.name for column in columns])
    sink = pa.BufferOutputStream()
    try:
        if format == wire.PARQUET:
            import pyarrow.parquet as pq  # It is slow to import.

            pq.write_table(table, sink)
        else:
            with (pa.ipc.new_file if format == wire.ARROW_FILE else pa.ipc.new_stream)(sink, table.schema) as writer:
                writer.write_table(table)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid, OSError) as error:
        raise NotAcceptableError(f"{format} cannot hold this table: {str(error)[:200]}; use CSV") from None
    yield sink.getvalue().to_pybytes()


def memory_to_write(columns: Sequence[ResultColumn], format: str) -> int:
    """Return about how much memory it takes to write a table and to hold all its bytes."""
    size = _COLUMN_BYTES * len(columns)
    for column in columns:
        if isinstance(column.values, Labels):
            size += 2 * column.values.values.nbytes + _NUMBER_TEXT_BYTES * len(column.values)
        elif column.labels is not None and column.labels.values.type == arrays.TEXT:
            indices, mask = missing.split(column.values)
            lengths = arrays.lengths(column.labels.values)[indices if mask is None else indices[~mask]]
            size += int(lengths.sum()) + 8 * len(indices)
        else:
            size += _NUMBER_TEXT_BYTES * len(column.values)
    return size if format == wire.CSV else 2 * size


def _csv_chunks(columns: Sequence[ResultColumn], threads: int) -> Iterator[bytes]:
    """Yield CSV in blocks of rows. pyarrow's own CSV writer is not used, because it puts all text in quotes."""
    names = _escape(arrays.from_strings([column.name for column in columns])).to_pylist()
    yield f"{','.join(names)}\r\n".encode()

    escaped: dict[int, ArrowArray] = {}  # Several columns may point into the same dates.
    formatters = [_formatter(column, escaped) for column in columns]
    comma, line_break, nothing = map(arrays.scalar, (",", "\r\n", ""))
    height = max(_BLOCK_CELLS // len(columns), _MIN_BLOCK_ROWS)

    def format_block(begin: int) -> bytes:
        *cells, last = [formatter(slice(begin, begin + height)) for formatter in formatters]
        if not cells:  # An empty line would not count as a row.
            last = pc.if_else(arrays.from_numpy(arrays.lengths(last) == 0), arrays.scalar('""'), last)
        lines = pc.binary_join_element_wise(*cells, pc.binary_join_element_wise(last, line_break, nothing), comma)
        return arrays.text_bytes(lines)[1].tobytes()

    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[bytes]] = deque()  # Few blocks are ahead of a reader that is slow, or that stops early.
        for begin in range(0, len(columns[0].values), height):
            pending.append(pool.submit(format_block, begin))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (block.result() for block in pending)


def _formatter(column: ResultColumn, escaped: dict[int, ArrowArray]) -> Callable[[slice], ArrowArray]:
    """Return a function that gives some rows of a column as cells of CSV."""
    labels = column.values if isinstance(column.values, Labels) else column.labels
    if labels is None:
        return column.numbers_as_text
    if id(labels) not in escaped:
        escaped[id(labels)] = _escape(labels.texts)
    texts = escaped[id(labels)]
    if column.labels is None:
        return lambda rows: texts[rows]
    return lambda rows: Labels(texts.take(column.numbers(rows))).texts


def _escape(texts: ArrowArray) -> ArrowArray:
    """Quote text that needs it, and put an apostrophe before any that a spreadsheet would run as a formula."""
    offsets, data = arrays.text_bytes(texts)
    first_bytes = data[offsets[: np.searchsorted(offsets, len(data))]].tobytes()
    if any(character in first_bytes for character in _FORMULA_STARTS):
        is_formula = arrays.matches(texts, r"^[=+\-@\t\r]") & ~arrays.matches(texts, f"^(?:{numbers.PLAIN.pattern})$")
        texts = _surround(texts, is_formula, "'", "")
    if arrays.contains(texts, b',"\r\n'):
        texts = _surround(pc.replace_substring(texts, '"', '""'), arrays.matches(texts, r'[,"\r\n]'), '"', '"')
    return texts


def _surround(texts: ArrowArray, where: Array, before: str, after: str) -> ArrowArray:
    surrounded = pc.binary_join_element_wise(arrays.scalar(before), texts, arrays.scalar(after), arrays.scalar(""))
    return pc.if_else(arrays.from_numpy(where), surrounded, texts)
