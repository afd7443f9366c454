"""`tensord run --plot`: the checks before the scan runs, and the writing of the plot afterwards."""

import importlib
import warnings
from pathlib import Path

from tensord._cli import display, outputs, series
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, TensordError

SUFFIXES = (".png", ".svg", ".pdf")


def check(path: Path, source: Path) -> None:
    """Validate the plot's path, and check that matplotlib is installed."""
    outputs.check_destination(path, source, "plot", SUFFIXES)
    try:
        importlib.import_module("tensord._cli.figures")
    except ModuleNotFoundError as error:
        package = (error.name or "matplotlib").partition(".")[0]
        raise TensordError(
            f"--plot needs the package {package}; in tensord's checkout run: pip install '.[plot]'"
        ) from None


def check_input(x: Array) -> None:
    if not x.size:
        raise InvalidArgumentError(f"its shape is {x.shape}, so there is nothing to plot; leave out --plot")


def write(path: Path, source: Path, x: Array, result: outputs.Result) -> None:
    from tensord._cli import figures

    selection = series.select(x, result)
    with warnings.catch_warnings(record=True) as warned, outputs.atomic_write(path) as file:
        warnings.simplefilter("always")
        figures.save(file, path.suffix.lower()[1:], selection, result, source.name)
    display.say(f"wrote {path}")
    if len(selection.series) < selection.total:
        has_columns = result.table is not None and result.dim % 2 == 0 and len(result.table.scanned) > 1
        advice = "; --columns chooses among the columns" * has_columns
        display.say(f"the plot has the first {len(selection.series)} of {selection.total} series{advice}")
    if path.suffix.lower() != ".svg" and any("missing from" in str(warning.message) for warning in warned):
        display.say("warning: the plot's font lacks some characters of the names; an .svg uses its viewer's fonts")
