"""`tensord run`, which runs a scan, a window or a recurrence on a file."""

import atexit
import contextlib
import gc
import inspect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tensord._cli import completion, display, inputs, outputs, plots, scans
from tensord._cli.completion import SERIES_OPS
from tensord._cli.options import UrlOrEmbedded, connected_or_embedded
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, TensordError, error_prefix
from tensord.spec.ops import find_op
from tensord.spec.ops.definition import Op
from tensord.spec.tables.options import Budget, TableOptions, asks_for_float64, split_names
from tensord.spec.tables.overflow import TableResults


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Turn the collector off, also at exit. A run makes hardly any cycles, and its imports make very many objects."""
    gc.disable()
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.enable()


@_without_garbage_collection()
def run(
    op: Annotated[str, typer.Argument(help=f"One of {', '.join(SERIES_OPS)}.", autocompletion=completion.series_ops)],
    file: Annotated[
        Path, typer.Argument(help="A CSV, Parquet, Arrow, xlsx, JSON Lines, JSON, npy, npz or safetensors file.")
    ],
    dim: Annotated[int, typer.Option("--dim", "--axis", help="The dim to scan; 0 runs down a table's rows.")] = 0,
    reverse: Annotated[bool, typer.Option("--reverse", help="Scan from the far end.")] = False,
    dtype: Annotated[
        str | None, typer.Option(help="Cast to this dtype before the scan.", autocompletion=completion.dtypes)
    ] = None,
    window: Annotated[int | None, typer.Option(help="For rolling_*: the number of rows in a window.")] = None,
    min_periods: Annotated[
        int | None, typer.Option(help="For rolling_*: the fewest values that give a result; the window by default.")
    ] = None,
    correction: Annotated[
        float | None, typer.Option(help="For rolling_var and rolling_std: what the count is reduced by; 1 by default.")
    ] = None,
    alpha: Annotated[float | None, typer.Option(help="For ewm_*: the smoothing factor.")] = None,
    span: Annotated[float | None, typer.Option(help="For ewm_*: the span, in place of --alpha.")] = None,
    half_life: Annotated[float | None, typer.Option(help="For ewm_*: the half-life, in place of --alpha.")] = None,
    adjust: Annotated[
        bool | None, typer.Option(help="For ewm_*: whether to divide by the sum of the weights, as by default.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="For forward_fill: the most consecutive rows to fill.")] = None,
    columns: Annotated[list[str] | None, typer.Option(help="A table's columns, as A,B; else the numeric ones.")] = None,
    by: Annotated[list[str] | None, typer.Option(help="Scan each group that this column names by itself.")] = None,
    decimal: Annotated[str | None, typer.Option(help="A table's decimal mark, . or , where it is unclear.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="The character between a table's cells.")] = None,
    header: Annotated[bool | None, typer.Option(help="Whether a table's first row names its columns.")] = None,
    skip: Annotated[int | None, typer.Option(min=0, help="How many lines are above a table.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet of a workbook; else the first.")] = None,
    encoding: Annotated[str | None, typer.Option(help="A table's encoding, such as windows-1252; else UTF-8.")] = None,
    max_inflated_mib: Annotated[int, typer.Option(min=1, help="The MiB that a compressed table may expand to.")] = 1024,
    tensor: Annotated[str | None, typer.Option(help="The tensor to scan, in a file that holds several.")] = None,
    device: Annotated[
        str | None,
        typer.Option(help="Where to run; TENSORD_DEVICE or cpu by default.", autocompletion=completion.devices),
    ] = None,
    url: UrlOrEmbedded = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", help="Write a .csv, .parquet, .arrow, .json, .npz or .safetensors.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the input and its scan to a .png, .svg or .pdf.")] = None,
) -> None:
    """Run a scan, a moving window or a recurrence on a file."""
    definition = find_op(op)
    arguments = _op_arguments(
        definition, dim=dim, reverse=reverse or None, dtype=dtype if "dtype" in definition.parameters else None,
        window=window, min_periods=min_periods, correction=correction, alpha=alpha, span=span, half_life=half_life,
        adjust=adjust, limit=limit,
    )  # fmt: skip
    is_cast = "dtype" not in arguments and asks_for_float64(dtype)
    if by and dim in (1, -1):
        raise InvalidArgumentError("--by groups the rows, so the scan must run down them; leave out --dim")
    if out is not None:
        outputs.check_destination(out, file)
    if plot is not None:
        plots.check(plot, file)

    with error_prefix(str(file)):
        selected, grouping = (split_names(",".join(names)) if names else None for names in (columns, by))
        options = TableOptions(selected, grouping, decimal, delimiter, header, skip, sheet, encoding, dtype)
        source = inputs.read_input(file, options, tensor, Budget(max_inflated_mib << 20, "--max-inflated-mib"))
        if isinstance(source, np.ndarray):
            x, table = source, None
            if is_cast:
                raise InvalidArgumentError(f"{op} takes --dtype only for a table")
        else:
            if is_cast:
                source.to_float64()
            x, table = source.data, source
        if plot is not None:
            plots.check_input(x)
    report = None if table is None else table.report(op, arguments)
    if report is not None:
        display.describe_table(report)

    with ThreadPoolExecutor(1) as background:
        service = connected_or_embedded(url, device)
        try:
            if table is None:
                scanned = TableResults(scans.scan_array(service, op, x, arguments))
            else:
                scanned = scans.scan_table(service, op, table, arguments)
        finally:  # An embedded service takes a moment to stop, in which the result can be written.
            closing = background.submit(service.close)

        if table is not None and out is not None and out.suffix.lower() not in outputs.TABLE_SUFFIXES:
            scanned.require_one_dtype(table)
        for note in scanned.notes:
            display.say(note)
        if report is not None:
            report["notes"] = [*scanned.notes, *report["notes"]]
        _deliver(outputs.Result(op, scanned.outputs, dim, reverse, table, report, scanned.integers), x, file, out, plot)
        closing.result()


def _deliver(result: outputs.Result, x: Array, source: Path, out: Path | None, plot: Path | None) -> None:
    """Write or print the result, and plot it if asked."""
    if out is not None:
        outputs.write_file(out, result)
        display.say(f"wrote {out}")
    try:
        if plot is not None:  # Plot before printing, because a reader such as `head` ends the process early.
            plots.write(plot, source, x, result)
    except TensordError:
        if out is None:  # Print the result anyway, since the input may be a pipe that cannot be read again.
            display.print_result(result)
        raise
    if out is None:
        display.print_result(result)
    display.summarize(result)


def _op_arguments(op: Op, **flags: Any) -> dict[str, Any]:
    """Return the flags that were given as the op's arguments, after checking them against its signature."""
    if op.name not in SERIES_OPS:
        raise InvalidArgumentError(
            f"{op.name} is not a scan; this command runs {', '.join(SERIES_OPS)}. For other ops, use Python or REST"
        )
    parameters = inspect.signature(op.function).parameters
    for name, value in flags.items():
        if value is not None and name not in parameters:
            taken = ", ".join(_flag(name) for name in flags if name in parameters)
            raise InvalidArgumentError(f"{op.name} does not take {_flag(name)}; it takes {taken}")
        if value is None and name in parameters and parameters[name].default is inspect.Parameter.empty:
            raise InvalidArgumentError(f"{op.name} needs {_flag(name)}")
    return {name: value for name, value in flags.items() if value is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
