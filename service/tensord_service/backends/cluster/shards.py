"""A tensor on the device `cluster`: tasks yet to run, chunks on workers, or an upload on the API server's disk."""

import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from distributed import Future

from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import TooLargeError
from tensord.spec.sizes import Shape
from tensord_service.backends.cluster import NAME
from tensord_service.backends.cluster.chunks import Lazy, Piece
from tensord_service.backends.cluster.connection import is_lost
from tensord_service.backends.cluster.spool import Runs, Spooled
from tensord_service.dispatch import hooks, tracing

_TASK_BYTES = 1024  # on the API server


class Shards:
    """`futures` has the chunks once they exist, in row-major order. `source` has an upload's elements, in runs."""

    def __init__(self, shape: Shape, dtype: DType, force: Callable[["Shards"], None]) -> None:
        self.shape, self.dtype, self._force = shape, dtype, force
        self.array: Lazy = None
        self.futures: list[Future] = []
        self.source: Runs | None = None
        self.has_lineage = False  # whether the scheduler knows how to make its chunks again
        self.sending = threading.Lock()

    @property
    def is_pending(self) -> bool:
        return self.source is None and not self.futures

    @property
    def is_lost(self) -> bool:
        return self.source is None and any(map(is_lost, self.futures))

    def block_until_ready(self) -> None:
        self._force(self)

    def read(self, runs: Sequence[Spooled], pieces: Sequence[Piece], shape: Shape) -> Array:
        flat, filled = np.empty(sum([own.stop - own.start for own in pieces]), self.dtype), 0
        for run, start, stop in pieces:
            runs[run].read_into(flat[filled : (filled := filled + stop - start)], start)
        return flat.reshape(shape)


class Backlog:
    """What one program has yet to run."""

    def __init__(self) -> None:
        self.pending = weakref.WeakSet[Shards]()
        self.checks: list[Lazy] = []  # a step that can fail runs even if nothing reads its results
        self.ops = self._tasks = 0

    @classmethod
    def current(cls) -> "Backlog":
        unsettled = tracing.unchecked_ops.get()
        own: Backlog = cls() if unsettled is None else unsettled.setdefault(NAME, [cls()])[0]
        return own

    def count(self, tasks: int, most: int) -> None:
        """Before they are made."""
        self._tasks += tasks
        if self._tasks > most:
            raise TooLargeError(
                f"on {NAME}, the program would have {self._tasks} tasks by this step, and the limit is {most}; "
                "do it in parts"
            )
        if meter := hooks.meter.get():
            meter.reserve("cpu", self._tasks * _TASK_BYTES)
