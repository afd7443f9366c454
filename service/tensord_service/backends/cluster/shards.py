"""The data of a tensor on `cluster`: tasks that have not run, chunks on workers, or uploads on the server's disk."""

import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from distributed import Future

from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import TooLargeError
from tensord.spec.sizes import Shape
from tensord_service.backends.cluster import NAME
from tensord_service.backends.cluster.chunks import DaskArray, Span
from tensord_service.backends.cluster.connection import is_lost
from tensord_service.backends.cluster.spool import Spooled, Uploads
from tensord_service.dispatch import hooks, tracing

_TASK_BYTES = 1024  # the API server's memory for one task


class Shards:
    """A tensor's data. `futures` holds the computed chunks in row-major order, and `source` an upload's files."""

    def __init__(self, shape: Shape, dtype: DType, force: Callable[["Shards"], None]) -> None:
        self.shape, self.dtype, self._force = shape, dtype, force
        self.array: DaskArray = None
        self.futures: list[Future] = []
        self.source: Uploads | None = None
        self.has_lineage = False  # whether the scheduler can recompute its chunks
        self.send_lock = threading.Lock()

    @property
    def is_pending(self) -> bool:
        return self.source is None and not self.futures

    @property
    def is_lost(self) -> bool:
        return self.source is None and any(map(is_lost, self.futures))

    def block_until_ready(self) -> None:
        self._force(self)

    def read(self, uploads: Sequence[Spooled], spans: Sequence[Span], shape: Shape) -> Array:
        """Read these spans of the uploads from disk into one array."""
        flat, filled = np.empty(sum([span.stop - span.start for span in spans]), self.dtype), 0
        for source, start, stop in spans:
            uploads[source].read_into(flat[filled : (filled := filled + stop - start)], start)
        return flat.reshape(shape)


class PendingWork:
    """The tensors and checks of the current program that have not been computed yet."""

    def __init__(self) -> None:
        self.pending = weakref.WeakSet[Shards]()
        self.checks: list[DaskArray] = []  # a step that can fail runs even if nothing reads its results
        self.ops = self._tasks = 0

    @classmethod
    def current(cls) -> "PendingWork":
        unchecked = tracing.unchecked_ops.get()
        work: PendingWork = cls() if unchecked is None else unchecked.setdefault(NAME, [cls()])[0]
        return work

    def count(self, tasks: int, limit: int) -> None:
        """Count new tasks against the limit and the program's memory, before they are created."""
        self._tasks += tasks
        if self._tasks > limit:
            raise TooLargeError(
                f"on {NAME}, the program would have {self._tasks} tasks by this step, and the limit is {limit}; "
                "do it in parts"
            )
        if meter := hooks.meter.get():
            meter.reserve("cpu", self._tasks * _TASK_BYTES)
