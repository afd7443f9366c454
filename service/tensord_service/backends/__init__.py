"""The backends: each registers kernels at its key, and has devices that hold tensors."""

from collections.abc import Sequence
from typing import Any, Protocol

from tensord.spec.dtypes import Array
from tensord.spec.ops import OPS
from tensord_service.dispatch import state
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor


class Device(Protocol):
    """A device that derives from this gets the methods of an eager one that holds no memory of its own."""

    name: str
    keys: DispatchKeySet

    def upload(self, array: Array) -> Tensor:
        """A tensor on this device. It may share the array's memory."""

    def materialize(self, tensors: Sequence[Tensor]) -> None:
        """All that a program fetches or keeps here. A lazy device computes them now, together."""
        return

    def download(self, tensor: Tensor) -> Array: ...

    def retain(self, tensor: Tensor) -> Tensor:
        """The tensor, fit to outlive its request."""
        return tensor

    def describe(self) -> dict[str, Any]:
        """The device's entry in `/v1/devices`."""

    def capacity(self) -> int | None:
        """The bytes of its own memory, or None if its tensors count as the host's."""
        return None

    def trim(self, limit: int) -> int:
        """Give back idle buffers, down to this many bytes. Gives how many are left."""
        return 0


class Backend(Protocol):
    def register(self, dispatcher: Dispatcher) -> None: ...

    def devices(self) -> Sequence[Device]:
        """Those that work here."""

    def find(self, name: str) -> Device | None:
        """None for a name that is not this backend's, and an error for one of its own that does not work here."""

    def close(self) -> None:
        return None


def move_to_target(results: Sequence[Tensor], device: Device, host: Device, target: str | None) -> Sequence[Tensor]:
    """Move an op's result through the host to the device that its `device` argument names, if that is another one."""
    if target in (None, device.name):
        return results
    here = host.upload(device.download(results[0]))
    with state.isolated():
        return (here,) if target == host.name else OPS["to_device"].bind({"x": here, "device": target})
