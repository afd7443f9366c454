"""`tensord backup`, which copies a service's data directory."""

from pathlib import Path
from typing import Annotated

import typer

from tensord import _launcher
from tensord._cli import display
from tensord.spec.errors import DamagedError, show


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory for the copy.")],
    data_dir: Annotated[
        Path | None,
        typer.Option(envvar="TENSORD_DATA_DIR", help="The service's data directory, with the same default."),
    ] = None,
) -> None:
    """Make a consistent copy of a service's data directory, even while the service runs."""
    tensors, damaged = _launcher.back_up(data_dir and data_dir.expanduser(), folder.expanduser())
    display.say(f"backed up {len(tensors)} tensor{'s' * (len(tensors) != 1)} and the saved programs to {folder}")
    if damaged:
        names = ", ".join(f"{show(entry.name)} of the tenant {entry.tenant}" for entry in damaged)
        raise DamagedError(f"these tensors are damaged, and the rest of the backup is sound: {names}")
