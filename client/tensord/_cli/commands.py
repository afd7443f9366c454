"""The entry point of the `tensord` command, with its subcommands and their flags."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tensord import _launcher
from tensord._cli import checkpoints, completion, display, explain, inputs, keys, outputs, plots, scans, status
from tensord._cli.completion import SCANS
from tensord._cli.options import UrlOrEmbedded, connected_or_embedded
from tensord.spec.errors import InvalidArgumentError, TensordError, error_prefix
from tensord.spec.ops import find_op

app = typer.Typer(
    help="Run tensor ops on a tensord service.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(keys.app, name="keys")
app.command()(checkpoints.push)
app.command()(checkpoints.pull)
app.command()(status.status)
app.command()(explain.explain)


# These commands pass their flags to the service's package, which defines them and which the base install lacks.
_passthrough_command = partial(
    app.command,
    cls=completion.PassthroughCommand,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)


@_passthrough_command()
def serve(context: typer.Context) -> None:
    """Start the service."""
    _launcher.serve(context.args)


@_passthrough_command()
def scheduler(context: typer.Context) -> None:
    """Start the scheduler of a cluster."""
    _launcher.run_scheduler(context.args)


@_passthrough_command()
def worker(context: typer.Context) -> None:
    """Start a Dask worker, which joins a scheduler."""
    _launcher.run_worker(context.args)


@app.command()
def certs(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to create, for --cluster-tls.")],
) -> None:
    """Make a cluster's certificates, unless the folder has them."""
    is_new = _launcher.make_certificates(folder.expanduser())
    display.say(f"wrote certificates to {folder}" if is_new else f"{folder} has its certificates already")


@app.command()
def run(
    op: Annotated[str, typer.Argument(help=f"One of {', '.join(SCANS)}.", autocompletion=completion.scans)],
    file: Annotated[Path, typer.Argument(help="A CSV, JSON, npy, npz or safetensors file.")],
    dim: Annotated[int, typer.Option("--dim", "--axis", help="The dim to scan; 0 runs down a table's rows.")] = 0,
    reverse: Annotated[bool, typer.Option("--reverse", help="Scan from the far end.")] = False,
    dtype: Annotated[
        str | None, typer.Option(help="Cast to this dtype before the scan.", autocompletion=completion.dtypes)
    ] = None,
    columns: Annotated[list[str] | None, typer.Option(help="A table's columns, as A,B; else the numeric ones.")] = None,
    by: Annotated[list[str] | None, typer.Option(help="Scan each group that this column names by itself.")] = None,
    decimal: Annotated[str | None, typer.Option(help="A table's decimal mark, . or , where it is unclear.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="The character between a table's cells.")] = None,
    header: Annotated[bool | None, typer.Option(help="Whether a table's first row names its columns.")] = None,
    skip: Annotated[int | None, typer.Option(min=0, help="How many lines are above a table.")] = None,
    tensor: Annotated[str | None, typer.Option(help="The tensor to scan, in a file that holds several.")] = None,
    device: Annotated[
        str | None,
        typer.Option(help="Where to run; TENSORD_DEVICE or cpu by default.", autocompletion=completion.devices),
    ] = None,
    url: UrlOrEmbedded = None,
    out: Annotated[Path | None, typer.Option("-o", "--out", help="Write a .csv, .json, .npz or .safetensors.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the input and its scan to a .png, .svg or .pdf.")] = None,
) -> None:
    """Run a scan on a file."""
    if find_op(op).name not in SCANS:
        raise InvalidArgumentError(
            f"{op} is not a scan; this command runs {', '.join(SCANS)}. For other ops, use Python or REST"
        )
    if by and dim in (1, -1):
        raise InvalidArgumentError("--by groups the rows, so the scan must run down them; leave out --dim")
    if out is not None:
        outputs.check_destination(out, file)
    if plot is not None:
        plots.check(plot, file)

    with error_prefix(str(file)):
        selected, grouping = (",".join(names) if names else None for names in (columns, by))
        options = inputs.InputOptions(selected, decimal, delimiter, header, skip, tensor, grouping, dtype)
        x, table = inputs.read_input(file, options)
        if plot is not None:
            plots.check_input(x)
    arguments = {"dim": dim, "reverse": reverse, "dtype": dtype}
    if table is not None:
        display.describe_table(table.report(op, arguments))

    with connected_or_embedded(url, device) as service:
        if table is None:
            result = outputs.Result(op, scans.scan_array(service, op, x, arguments), dim, reverse, None, None)
        else:
            scanned = scans.scan_table(service, op, table, arguments)
            if out is not None and out.suffix.lower() != ".csv":
                scanned.require_one_dtype(table)
            for note in scanned.notes:
                display.say(note)
            report = table.report(op, arguments, scanned.notes)
            result = outputs.Result(op, scanned.outputs, dim, reverse, table, report, scanned.integers)

    if out is not None:
        outputs.write_file(out, result)
        display.say(f"wrote {out}")
    try:
        if plot is not None:  # Plot before printing, because a reader such as `head` ends the process early.
            plots.write(plot, file, x, result)
    except TensordError:
        if out is None:  # Print the result anyway, since the input may be a pipe that cannot be read again.
            display.print_result(result)
        raise
    if out is None:
        display.print_result(result)
    display.summarize(result)


def main() -> None:
    try:
        app()
    except TensordError as error:
        display.say(f"error: {error}")
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
