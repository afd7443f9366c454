"""The `xla` device. A tensor's `data` is a `Value`: a leaf with an array, or an output of a node yet to run."""

import importlib.metadata
import importlib.util
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from tensord.spec.buffers import aligned_empty
from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError
from tensord.spec.evaluation import evaluator
from tensord_service import descriptors
from tensord_service.backends.xla import ir, replays
from tensord_service.backends.xla.buffer_pool import OutputPool, PooledAllocation
from tensord_service.backends.xla.cache import Cache
from tensord_service.dispatch import tracing
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.meta import ShapeMeta

if TYPE_CHECKING:
    from tensord_service.backends.xla.runtime import Runtime

NO_JAX = "the device 'xla' is not available: it needs JAX; run pip install '.[xla]'"
_PLUG_INS = "jax_plugins"  # a namespace package, and a group of entry points


class XlaDevice:
    name, keys = "xla", DispatchKeySet(DispatchKey.XLA)

    def __init__(self) -> None:
        self.usage, self.cache, self.output_pool = MemoryCounter(), Cache(), OutputPool()
        self._runtime: Runtime | None = None
        self._lock = threading.Lock()

    def start(self) -> "Runtime":
        """The first call imports JAX."""
        if self._runtime is None:
            with self._lock:
                try:
                    from tensord_service.backends.xla.runtime import Runtime

                    self._runtime = self._runtime or Runtime(self.usage, self.cache, self.output_pool)
                except ImportError as error:
                    descriptors.raise_if_ran_out(error)
                    raise DeviceError(f"{NO_JAX} ({error})") from None
                except RuntimeError as error:
                    raise DeviceError(f"the device 'xla' is not available: JAX did not start ({error})") from None
        return self._runtime

    def tensor(self, value: ir.Value) -> Tensor:
        """XLA chooses the layouts inside a computation, and gives its results in row-major order."""
        kind, strides = value.type, [1]
        for size in reversed(kind.shape):
            strides.append(strides[-1] * max(size, 1))
        meta = ShapeMeta(kind.shape, tuple(strides[-2::-1]))
        tensor = Tensor(value, kind.dtype, meta, self.name, self.keys, value.allocation)
        value.holder, value.compute = weakref.ref(tensor), self.force
        return tensor

    def adopt(self, array: Array) -> Tensor:
        """A tensor that reads this array whenever its graph runs."""
        return self.tensor(ir.placeholder(array.shape, array.dtype, array, Allocation(self.usage, array.nbytes, True)))

    def upload(self, array: Array) -> Tensor:
        """Nothing writes to a program's inputs. But an array that a step brings may be reused by a later one."""
        return self.adopt(_copied(array) if evaluator.get(None) or not array.flags.aligned else array)

    def force(self, values: Sequence[ir.Value]) -> None:
        """In the middle of a program."""
        if any(not isinstance(value.node, ir.Leaf) for value in values):
            self.start().run(values, [], is_last=False)
            if unsettled := (tracing.unchecked_ops.get() or {}).get(self.name):
                unsettled[:] = [node for node in unsettled if not node.has_run]

    def materialize(self, tensors: Sequence[Tensor]) -> None:
        """A step that can fail is checked even if nothing reads its results, as on a device that runs every step."""
        unsettled = [node for node in (tracing.unchecked_ops.get() or {}).pop(self.name, ()) if not node.has_run]
        if unsettled or any(not isinstance(x.data.node, ir.Leaf) for x in tensors):
            self.start().run([x.data for x in tensors], unsettled, is_last=True)

    def download(self, tensor: Tensor) -> Array:
        if recording := replays.current.get():
            recording.is_spoilt = True
        self.force([tensor.data])
        array, allocation = np.asarray(tensor.data.node.data), tensor.data.allocation
        if isinstance(allocation, PooledAllocation):  # every view of the array holds the array
            weakref.finalize(array, lambda held: None, allocation)
        return array

    def retain(self, tensor: Tensor) -> Tensor:
        """JAX may alias a NumPy array even when told not to, so an input is copied before it is handed over."""
        self.force([tensor.data])
        if not isinstance(array := tensor.data.node.data, np.ndarray):
            return tensor
        resident = self.start().put(_copied(array))
        return self.tensor(ir.placeholder(tensor.shape, tensor.dtype, resident, Allocation(self.usage, array.nbytes)))

    def describe(self) -> dict[str, Any]:
        platform, figures = self._platform()
        if platform == "cpu":
            host = psutil.virtual_memory()
            figures = {"total": host.total, "available": host.available, "pooled": self.output_pool.idle_bytes}
        memory = {**figures, "live": self.usage.live, "peak": self.usage.peak}
        return {"name": self.name, "platform": platform, "memory": memory, "executables": self.cache.describe()}

    def capacity(self) -> int | None:
        return self._platform()[1].get("total")

    def trim(self, limit: int) -> int:
        self.output_pool.trim(limit)
        return self.output_pool.idle_bytes

    def _platform(self) -> tuple[str, dict[str, int]]:
        """Without a plug-in JAX has only the CPU, and need not be imported to say so."""
        if self._runtime or importlib.util.find_spec(_PLUG_INS) or importlib.metadata.entry_points(group=_PLUG_INS):
            return self.start().platform, self.start().memory()
        return "cpu", {}


def _copied(array: Array) -> Array:
    """Aligned, so that XLA on the CPU reads it where it lies."""
    copy = aligned_empty(array.size, array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
