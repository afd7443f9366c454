"""A tensor on the service."""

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
    """A value: nothing writes to it once it is made. `data` is the backend's own array.

    The exception is a tensor at its last use whose memory nothing else holds. If it `is_donated`, the primitive that
    gets it may put its result there.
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
        """The same values, without a tape."""
        return self

    def wait(self) -> None:
        """Until a device that works by itself has made this tensor. A lazy one makes it, and its memory, now."""
        if wait := getattr(self.data, "block_until_ready", None):
            wait()
            self.allocation = self.allocation or getattr(self.data, "allocation", None)

    def numpy(self) -> Array:
        """The values, for a mode to read. No mode sees the download."""
        with state.isolated():
            here: Any = self.to_device("cpu")
        view: Array = here.data.view()
        view.flags.writeable = False
        return view


class TensorSubclass(Tensor):
    """A tensor that sees its ops after the modes and before the dispatch table."""

    __slots__ = ()

    @classmethod
    def handle(cls, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        """Run the op, as a rule by calling ops on the plain tensors inside."""
        raise NotImplementedError

    def unwrapped(self) -> Tensor:
        """What ops see while subclasses are disabled."""
        raise NotImplementedError
