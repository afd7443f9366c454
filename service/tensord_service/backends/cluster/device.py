"""The `cluster` device. A tensor's `data` is its `Shards`. Ops add tasks, which run when a value is needed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task
from distributed import Future, KilledWorker

from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import WorkerLostError, from_problem
from tensord.spec.sizes import Shape
from tensord_service.backends import Device
from tensord_service.backends.cluster import NAME, tasks
from tensord_service.backends.cluster.chunks import (
    Chunks,
    Lazy,
    Piece,
    cells,
    chunks_of,
    count_of,
    is_own,
    lazy,
    new_name,
    recut,
    ref,
)
from tensord_service.backends.cluster.connection import Connection, is_lost
from tensord_service.backends.cluster.fusion import fused
from tensord_service.backends.cluster.shards import Backlog, Shards
from tensord_service.backends.cluster.spool import Runs, Spool, Spooled
from tensord_service.dispatch import hooks
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.meta import ShapeMeta

_BATCH_BYTES, _BATCH_CHUNKS = 32 << 20, 64  # on their way to or from the workers at once


class Settings(Protocol):
    """What the device reads of the service's."""

    chunk_size: int
    max_tasks: int

    @property
    def policy(self) -> Mapping[str, Any]: ...
    def tenant_quota(self, whole: int, quota: int | None = None) -> int: ...


class ClusterDevice(Device):
    name, keys = NAME, DispatchKeySet(DispatchKey.Cluster)

    def __init__(self, link: Connection, spool: Spool, settings: Settings) -> None:
        self.link, self.spool, self.settings, self.usage = link, spool, settings, MemoryCounter()
        self._turns = itertools.count()

    def count(self, tasks: int) -> None:
        Backlog.current().count(tasks, self.settings.max_tasks)

    def chunks(self, shape: Shape) -> Chunks:
        """For a layer that is about to be made."""
        self.count(count_of(shape, self.settings.chunk_size))
        return chunks_of(shape, self.settings.chunk_size)

    def tensor(self, array: Lazy) -> Tensor:
        shards = Shards(array.shape, array.dtype, self._force)
        shards.array = array
        Backlog.current().pending.add(shards)
        return self._tensor(shards)

    def spooled(self, source: Runs, shape: Shape, dtype: DType) -> Tensor:
        shards = Shards(shape, dtype, self._force)
        shards.source = source
        return self._tensor(shards)

    def array(self, x: Tensor) -> Lazy:
        """An upload goes to the workers when an op first reads it, and again if one of them has died."""
        shards: Shards = x.data
        if shards.source is not None:
            while not shards.sending.acquire(timeout=0.1):
                hooks.request.get().check()
            try:
                if not shards.futures or any(map(is_lost, shards.futures)):
                    self._send(shards, shards.source.listed())
            finally:
                shards.sending.release()
        return shards.array

    def upload(self, array: Array) -> Tensor:
        return self.spooled(Runs(self.spool.put(array, hooks.request.get().tenant)), array.shape, array.dtype)

    def materialize(self, tensors: Sequence[Tensor]) -> None:
        self.run([x.data for x in tensors])

    def download(self, tensor: Tensor) -> Array:
        shards: Shards = tensor.data
        if shards.source is not None:
            hooks.request.get().check()
            runs = shards.source.listed()
            return shards.read(runs, [Piece(n, 0, run.size) for n, run in enumerate(runs)], tensor.shape)
        self._force(shards)
        if len(shards.futures) == 1:
            return np.asarray(self.fetch(shards.futures)[0])
        flat, filled, step = np.empty(tensor.size, tensor.dtype), 0, self._batch(tensor.dtype)
        for first in range(0, len(shards.futures), step):
            for chunk in self.fetch(shards.futures[first : first + step]):
                flat[filled : (filled := filled + chunk.size)].reshape(chunk.shape)[...] = chunk
        return flat.reshape(tensor.shape)

    def retain(self, tensor: Tensor) -> Tensor:
        self._force(shards := tensor.data)
        if shards.has_lineage:
            self._perform(self.link.cut_lineage(shards.futures))
            shards.has_lineage = False
        return tensor

    def describe(self) -> dict[str, Any]:
        memory = {"total": self.capacity(), "live": self.usage.live, "peak": self.usage.peak}
        workers = sorted([own.name for own in self.link.workers.values()])
        return {"name": NAME, "chunk_size": self.settings.chunk_size, "memory": memory, "workers": workers}

    def capacity(self) -> int:
        return sum([own.memory // 2 + own.disk for own in self.link.available()])

    def run(self, wanted: Collection[Shards]) -> None:
        """These, and the steps that can fail. Of several that do, the earliest is the error."""
        backlog = Backlog.current()
        pending = [own for own in dict.fromkeys(wanted) if own.is_pending]
        arrays = [self._with_own_keys(own.array) for own in pending]
        checks, backlog.checks, backlog.ops = backlog.checks, [], 0
        for shards, (array, futures) in zip(pending, self.compute([*checks, *arrays])[len(checks) :], strict=True):
            shards.array, shards.futures, shards.has_lineage = array, futures, True
            backlog.pending.discard(shards)

    def flush(self) -> None:
        """In the middle of a program. All that is alive is computed, or its tasks would run again for a later step."""
        self.run(list(Backlog.current().pending))

    def compute(self, arrays: Sequence[Lazy], **options: Any) -> list[tuple[Lazy, list[Future]]]:
        """Gives each array without its tasks, and its chunks."""
        if not arrays:
            return []
        keys = [[(array.name, *cell.at) for cell in cells(array.chunks)] for array in arrays]
        flat = list(dict.fromkeys(itertools.chain(*keys)))
        graph = HighLevelGraph.merge(*[array.dask for array in arrays]).cull(set(flat))
        futures = dict(zip(flat, self.link.submit(fused(graph.to_dict(), flat), flat, **options), strict=True))
        try:
            self._perform(self.link.wait(futures.values()))
        except BaseException:
            for future in futures.values():
                future.release()
            raise
        layers = [{key: futures[key] for key in own} for own in keys]
        return [
            (lazy(array.name, layer, [], array.chunks, array.dtype), list(layer.values()))
            for array, layer in zip(arrays, layers, strict=True)
        ]

    def fetch(self, futures: Sequence[Future]) -> list[Any]:
        found: list[Any] = self._perform(self.link.gather(futures))
        return found

    def _perform(self, work: Any, check: Callable[[], object] | None = None) -> Any:
        try:
            return self.link.run(work, check or self.link.await_workers)
        except tasks.Refusal as refusal:
            raise from_problem(refusal.args[0], refusal.args[0]["status"]) from None
        except KilledWorker:
            raise WorkerLostError("several workers died while they ran one task of this program") from None

    def _force(self, shards: Shards) -> None:
        if shards.is_pending:
            self.run([shards, *Backlog.current().pending])

    def _tensor(self, shards: Shards) -> Tensor:
        strides = list(itertools.accumulate([max(size, 1) for size in reversed(shards.shape)], int.__mul__, initial=1))
        meta = ShapeMeta(shards.shape, tuple(strides[-2::-1]))
        allocation = Allocation(self.usage, math.prod(shards.shape) * shards.dtype.itemsize)
        return Tensor(shards, shards.dtype, meta, NAME, self.keys, allocation)

    def _with_own_keys(self, array: Lazy) -> Lazy:
        """dask.array names a task by its work, so two requests may share one. But a result's lineage may be cut."""
        if is_own(array.name) and not isinstance(next(iter(array.dask.layers[array.name].values())), Future):
            return array
        name = new_name("result")
        layer = {
            (key := (name, *cell.at)): Task(key, tasks.owning, ref(array, cell.at)) for cell in cells(array.chunks)
        }
        return lazy(name, layer, [array], array.chunks, array.dtype)

    def _batch(self, dtype: DType) -> int:
        return min(max(_BATCH_BYTES // (self.settings.chunk_size * dtype.itemsize), 1), _BATCH_CHUNKS)

    def _send(self, shards: Shards, source: Sequence[Spooled]) -> None:
        """Only the chunks that no worker has. They get new keys, since the scheduler has cancelled their old ones."""
        chunks, step, name = self.chunks(shards.shape), self._batch(shards.dtype), new_name("upload")
        self.count(len(source))
        planned = list(recut([run.size for run in source], chunks))
        futures = {n: future for n, future in enumerate(shards.futures) if not is_lost(future)}
        absent = [n for n in range(len(planned)) if n not in futures]
        if meter := hooks.meter.get():
            meter.reserve("cpu", min(step, len(absent)) * planned[0][0].size * shards.dtype.itemsize)
        # The same position of two uploads goes to the same worker, but those of one chunk take turns.
        turn = 0 if len(planned) > 1 else next(self._turns)
        for first in range(0, len(absent), step):
            homes = [own.address for own in sorted(self.link.await_workers()) for _ in range(own.threads)]
            values = defaultdict[str, dict[Any, Array]](dict)
            for n in (batch := absent[first : first + step]):
                cell, pieces = planned[n]
                values[homes[(turn + n) % len(homes)]][name, *cell.at] = shards.read(source, pieces, cell.shape)
            placed = self._perform(self.link.scatter(values), partial(self.link.require_present, *values))
            futures.update({n: placed[name, *planned[n][0].at] for n in batch})
        layer: dict[Any, Any] = {future.key: future for future in futures.values()}
        for n, (cell, _) in enumerate(planned):
            layer.setdefault(key := (name, *cell.at), Alias(key, futures[n].key))
        shards.array, shards.futures = (
            lazy(name, layer, [], chunks, shards.dtype),
            [*map(futures.get, range(len(planned)))],
        )
