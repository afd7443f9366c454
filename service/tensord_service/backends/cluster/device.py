"""The `cluster` device. A tensor's `data` is a `Shards` object, and its tasks run when its value is needed."""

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
    DaskArray,
    Span,
    chunk_count,
    chunk_ref,
    chunk_sizes,
    dask_array,
    is_unique_name,
    iter_chunks,
    locate_chunks,
    new_name,
)
from tensord_service.backends.cluster.connection import Connection, is_lost
from tensord_service.backends.cluster.fusion import fused
from tensord_service.backends.cluster.shards import PendingWork, Shards
from tensord_service.backends.cluster.spool import Spool, Spooled, Uploads
from tensord_service.dispatch import hooks
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.meta import ShapeMeta

_BATCH_BYTES, _BATCH_CHUNKS = 32 << 20, 64  # the most that is sent to or fetched from workers at once


class Settings(Protocol):
    """The service's settings that the device reads."""

    chunk_size: int
    max_tasks: int

    @property
    def policy(self) -> Mapping[str, Any]: ...
    def tenant_quota(self, whole: int, quota: int | None = None) -> int: ...


class ClusterDevice(Device):
    """Holds tensors as chunks on Dask workers, and submits the task graphs that compute them."""

    name, keys = NAME, DispatchKeySet(DispatchKey.Cluster)

    def __init__(self, link: Connection, spool: Spool, settings: Settings) -> None:
        self.link, self.spool, self.settings, self.usage = link, spool, settings, MemoryCounter()
        self._round_robin = itertools.count()

    def count(self, tasks: int) -> None:
        """Count new tasks against the program's limit, before they are created."""
        PendingWork.current().count(tasks, self.settings.max_tasks)

    def chunks(self, shape: Shape) -> Chunks:
        """Return the chunks of a new layer of this shape, and count its tasks."""
        self.count(chunk_count(shape, self.settings.chunk_size))
        return chunk_sizes(shape, self.settings.chunk_size)

    def tensor(self, array: DaskArray) -> Tensor:
        """Return a tensor for a Dask array that has not been computed yet."""
        shards = Shards(array.shape, array.dtype, self._force)
        shards.array = array
        PendingWork.current().pending.add(shards)
        return self._tensor(shards)

    def spooled(self, source: Uploads, shape: Shape, dtype: DType) -> Tensor:
        """Return a tensor for uploads that are on the API server's disk."""
        shards = Shards(shape, dtype, self._force)
        shards.source = source
        return self._tensor(shards)

    def array(self, x: Tensor) -> DaskArray:
        """Return a tensor's Dask array.

        An upload is sent to the workers when an op first reads it, and again if one of them has died.
        """
        shards: Shards = x.data
        if shards.source is not None:
            while not shards.send_lock.acquire(timeout=0.1):
                hooks.request.get().check()
            try:
                if not shards.futures or any(map(is_lost, shards.futures)):
                    self._send(shards, shards.source.flatten())
            finally:
                shards.send_lock.release()
        return shards.array

    def upload(self, array: Array) -> Tensor:
        return self.spooled(Uploads(self.spool.put(array, hooks.request.get().tenant)), array.shape, array.dtype)

    def materialize(self, tensors: Sequence[Tensor]) -> None:
        self.run([x.data for x in tensors])

    def download(self, tensor: Tensor) -> Array:
        shards: Shards = tensor.data
        if shards.source is not None:
            hooks.request.get().check()
            uploads = shards.source.flatten()
            return shards.read(uploads, [Span(n, 0, upload.size) for n, upload in enumerate(uploads)], tensor.shape)
        self._force(shards)
        if len(shards.futures) == 1:
            return np.asarray(self.fetch(shards.futures)[0])
        flat, filled, step = np.empty(tensor.size, tensor.dtype), 0, self._batch_size(tensor.dtype)
        for first in range(0, len(shards.futures), step):
            for chunk in self.fetch(shards.futures[first : first + step]):
                flat[filled : (filled := filled + chunk.size)].reshape(chunk.shape)[...] = chunk
        return flat.reshape(tensor.shape)

    def retain(self, tensor: Tensor) -> Tensor:
        """Compute a tensor that is to be kept, and make the scheduler forget the tasks that produced it."""
        self._force(shards := tensor.data)
        if shards.has_lineage:
            self._wait_for(self.link.cut_lineage(shards.futures))
            shards.has_lineage = False
        return tensor

    def describe(self) -> dict[str, Any]:
        memory = {"total": self.capacity(), "live": self.usage.live, "peak": self.usage.peak}
        workers = sorted([worker.name for worker in self.link.workers.values()])
        return {"name": NAME, "chunk_size": self.settings.chunk_size, "memory": memory, "workers": workers}

    def capacity(self) -> int:
        return sum([worker.memory // 2 + worker.disk for worker in self.link.available()])

    def run(self, targets: Collection[Shards]) -> None:
        """Compute these tensors, and every step that can fail. If several fail, raise the error of the earliest."""
        pending_work = PendingWork.current()
        pending = [shards for shards in dict.fromkeys(targets) if shards.is_pending]
        arrays = [self._with_unique_keys(shards.array) for shards in pending]
        checks, pending_work.checks, pending_work.ops = pending_work.checks, [], 0
        for shards, (array, futures) in zip(pending, self.compute([*checks, *arrays])[len(checks) :], strict=True):
            shards.array, shards.futures, shards.has_lineage = array, futures, True
            pending_work.pending.discard(shards)

    def flush(self) -> None:
        """Compute every live tensor in the middle of a program, so that no later step runs its tasks again."""
        self.run(list(PendingWork.current().pending))

    def compute(self, arrays: Sequence[DaskArray], **options: Any) -> list[tuple[DaskArray, list[Future]]]:
        """Run the tasks of these arrays. For each, return an array that refers only to futures, and those futures."""
        if not arrays:
            return []
        keys = [[(array.name, *chunk.position) for chunk in iter_chunks(array.chunks)] for array in arrays]
        flat = list(dict.fromkeys(itertools.chain(*keys)))
        graph = HighLevelGraph.merge(*[array.dask for array in arrays]).cull(set(flat))
        futures = dict(zip(flat, self.link.submit(fused(graph.to_dict(), flat), flat, **options), strict=True))
        try:
            self._wait_for(self.link.wait(futures.values()))
        except BaseException:
            for future in futures.values():
                future.release()
            raise
        layers = [{key: futures[key] for key in array_keys} for array_keys in keys]
        return [
            (dask_array(array.name, layer, [], array.chunks, array.dtype), list(layer.values()))
            for array, layer in zip(arrays, layers, strict=True)
        ]

    def fetch(self, futures: Sequence[Future]) -> list[Any]:
        values: list[Any] = self._wait_for(self.link.gather(futures))
        return values

    def _wait_for(self, coroutine: Any, check: Callable[[], object] | None = None) -> Any:
        """Run a coroutine of the connection, and turn Dask's errors into tensord's."""
        try:
            return self.link.run(coroutine, check or self.link.await_workers)
        except tasks.TaskError as error:
            raise from_problem(error.args[0], error.args[0]["status"]) from None
        except KilledWorker:
            raise WorkerLostError("several workers died while they ran one task of this program") from None

    def _force(self, shards: Shards) -> None:
        if shards.is_pending:
            self.run([shards, *PendingWork.current().pending])

    def _tensor(self, shards: Shards) -> Tensor:
        strides = list(itertools.accumulate([max(size, 1) for size in reversed(shards.shape)], int.__mul__, initial=1))
        meta = ShapeMeta(shards.shape, tuple(strides[-2::-1]))
        allocation = Allocation(self.usage, math.prod(shards.shape) * shards.dtype.itemsize)
        return Tensor(shards, shards.dtype, meta, NAME, self.keys, allocation)

    def _with_unique_keys(self, array: DaskArray) -> DaskArray:
        """Return an array whose chunks have keys that no other request uses.

        The tasks of dask.array are named by a hash of their work, so two requests may share one. That is not safe for a
        result, because its lineage may be cut.
        """
        if is_unique_name(array.name) and not isinstance(next(iter(array.dask.layers[array.name].values())), Future):
            return array
        name = new_name("result")
        layer = {
            (key := (name, *chunk.position)): Task(key, tasks.detach, chunk_ref(array, chunk.position))
            for chunk in iter_chunks(array.chunks)
        }
        return dask_array(name, layer, [array], array.chunks, array.dtype)

    def _batch_size(self, dtype: DType) -> int:
        return min(max(_BATCH_BYTES // (self.settings.chunk_size * dtype.itemsize), 1), _BATCH_CHUNKS)

    def _send(self, shards: Shards, source: Sequence[Spooled]) -> None:
        """Send the chunks of an upload that no worker has.

        They get new keys, because the scheduler has cancelled their old ones.
        """
        chunks, step, name = self.chunks(shards.shape), self._batch_size(shards.dtype), new_name("upload")
        self.count(len(source))
        planned = list(locate_chunks([upload.size for upload in source], chunks))
        futures = {n: future for n, future in enumerate(shards.futures) if not is_lost(future)}
        absent = [n for n in range(len(planned)) if n not in futures]
        if meter := hooks.meter.get():
            meter.reserve("cpu", min(step, len(absent)) * planned[0][0].size * shards.dtype.itemsize)
        # Chunks at the same position of two uploads go to the same worker. Uploads of one chunk go round-robin.
        offset = 0 if len(planned) > 1 else next(self._round_robin)
        for first in range(0, len(absent), step):
            addresses = [worker.address for worker in sorted(self.link.await_workers()) for _ in range(worker.threads)]
            values = defaultdict[str, dict[Any, Array]](dict)
            for n in (batch := absent[first : first + step]):
                chunk, spans = planned[n]
                values[addresses[(offset + n) % len(addresses)]][name, *chunk.position] = shards.read(
                    source, spans, chunk.shape
                )
            scattered = self._wait_for(self.link.scatter(values), partial(self.link.require_present, *values))
            futures.update({n: scattered[name, *planned[n][0].position] for n in batch})
        layer: dict[Any, Any] = {future.key: future for future in futures.values()}
        for n, (chunk, _) in enumerate(planned):
            layer.setdefault(key := (name, *chunk.position), Alias(key, futures[n].key))
        shards.array, shards.futures = (
            dask_array(name, layer, [], chunks, shards.dtype),
            [*map(futures.get, range(len(planned)))],
        )
