"""The service's tensor, which wraps a backend's array, and the base class of tensor subclasses."""

from collections.abc import Sequence
from typing import Any

from tensord.spec import tensor
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch import state
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.shapes.meta import ShapeMeta

# The names of the devices that cannot compute in float64. A plug-in's device adds itself when it starts.
SINGLE_PRECISION_DEVICES: set[str] = set()


class Tensor(tensor.Tensor):
    """An immutable tensor on a device. `data` is the backend's own array.

    There is one exception to immutability. At its last use, a tensor whose memory nothing else refers to is marked
    `is_donated`, and the kernel that receives it may write its result into that memory.
    """

    __slots__ = ("__weakref__", "allocation", "data", "device", "dtype", "is_donated", "keys", "meta", "shape")

    def __init__(
        self,
        data: Any,
        dtype: DType,
        meta: ShapeMeta,
        device: str,
        keys: DispatchKeySet,
        allocation: Allocation | None = None,
    ) -> None:
        self.data = data
        self.dtype = dtype
        self.meta = meta
        self.shape = meta.sizes
        self.device = device
        self.keys = keys
        self.allocation = allocation
        self.is_donated = False

    @property
    def _has_double_precision(self) -> bool:
        return self.device not in SINGLE_PRECISION_DEVICES

    def detached(self) -> "Tensor":
        """Return the same values, detached from the autograd tape."""
        return self

    def wait(self) -> None:
        """Wait until an asynchronous device has computed this tensor. A lazy device computes and allocates it now."""
        if wait := getattr(self.data, "block_until_ready", None):
            wait()
            self.allocation = self.allocation or getattr(self.data, "allocation", None)

    def numpy(self) -> Array:
        """Return the values as a read-only array, for a mode to inspect. No mode sees the download."""
        with state.isolated():
            on_cpu: Any = self.to_device("cpu")
        view: Array = on_cpu.data.view()
        view.flags.writeable = False
        return view


class TensorSubclass(Tensor):
    """A tensor that intercepts its ops after the modes and before the dispatch table, as `__torch_dispatch__` does."""

    __slots__ = ()

    @classmethod
    def handle(cls, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        """Run the op, usually by calling ops on the plain tensors inside."""
        raise NotImplementedError

    def unwrapped(self) -> Tensor:
        """Return the plain tensor that ops receive while subclasses are disabled."""
        raise NotImplementedError
