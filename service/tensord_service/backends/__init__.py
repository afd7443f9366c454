"""The backends. Each one registers kernels at its dispatch key, and provides the devices that hold its tensors."""

from collections.abc import Sequence
from typing import Any, Protocol

from tensord.spec.dtypes import Array
from tensord.spec.ops import OPS
from tensord_service.dispatch import state
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor


class Device(Protocol):
    """A device that holds tensors. The default methods suit an eager device whose tensors are in host memory."""

    name: str
    keys: DispatchKeySet

    def upload(self, array: Array) -> Tensor:
        """Return an array as a tensor on this device. The tensor may share the array's memory."""

    def materialize(self, tensors: Sequence[Tensor]) -> None:
        """Compute the tensors that a program fetches or keeps. A lazy device computes them all together."""
        return

    def download(self, tensor: Tensor) -> Array:
        """Return a tensor's values as a NumPy array, which may share its memory."""

    def retain(self, tensor: Tensor) -> Tensor:
        """Return a tensor that can safely outlive its request, copying this one if needed."""
        return tensor

    def describe(self) -> dict[str, Any]:
        """Return the device's entry in `/v1/devices`."""

    def capacity(self) -> int | None:
        """Return the bytes of the device's memory, or None if its tensors count as host memory."""
        return None

    def trim(self, limit: int) -> int:
        """Free idle pooled buffers until at most `limit` bytes are left, and return how many are left."""
        return 0


class Backend(Protocol):
    """A set of kernels, and the devices on which they run."""

    def register(self, dispatcher: Dispatcher) -> None:
        """Register the backend's kernels at its dispatch key."""

    def devices(self) -> Sequence[Device]:
        """Return the devices that are available on this machine."""

    def find(self, name: str) -> Device | None:
        """Return the named device, or None if it is another backend's. Raise an error if it is not available."""

    def close(self) -> None:
        return None


def move_to_target(results: Sequence[Tensor], device: Device, host: Device, target: str | None) -> Sequence[Tensor]:
    """Move an op's result through the host to the device that its `device` argument names, if that is another one."""
    if target in (None, device.name):
        return results
    on_host = host.upload(device.download(results[0]))
    with state.isolated():
        return (on_host,) if target == host.name else OPS["to_device"].bind({"x": on_host, "device": target})
