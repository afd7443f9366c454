"""The progress bar of the CLI and the SDK. Rich is slow to import, so the SDK imports this module only when needed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TimeRemainingColumn, TransferSpeedColumn

_LONG_BYTES, _LONG_SECONDS = 16 << 20, 1.0


@contextmanager
def transfer_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield a progress callback, which shows a bar on the terminal if a transfer is large or turns out to be slow."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    tasks: dict[str, TaskID] = {}
    start_times: dict[str, float] = {}

    def update(direction: str, done: int, total: int | None) -> None:
        if direction not in tasks:
            waited = time.monotonic() - start_times.setdefault(direction, time.monotonic())
            if (total or done) < _LONG_BYTES and waited < _LONG_SECONDS:
                return
            bars.start()
            tasks[direction] = bars.add_task(direction, total=total)
        bars.update(tasks[direction], completed=done)

    try:
        yield update
    finally:
        if tasks:
            bars.stop()
