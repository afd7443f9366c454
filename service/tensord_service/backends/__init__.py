"""The backends: each holds tensors on one kind of device, and registers kernels at its key."""

from typing import Any, Protocol

from tensord.spec.dtypes import Array
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.tensor import Tensor


class Backend(Protocol):
    name: str

    def register(self, dispatcher: Dispatcher) -> None: ...

    def upload(self, array: Array) -> Tensor:
        """A tensor on this device. It may share the array's memory."""

    def download(self, tensor: Tensor) -> Array: ...

    def describe(self) -> dict[str, Any]:
        """The device's entry in `/v1/devices`."""

    def close(self) -> None: ...
