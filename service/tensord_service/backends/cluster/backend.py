"""The `cluster` backend. It registers its kernel even when the service has no Dask scheduler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensord.spec.errors import DeviceError
from tensord.spec.ops import BACKEND_OPS
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.backends import Backend, Device
from tensord_service.backends.cluster import NAME
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import Kernel
from tensord_service.dispatch.tensor import Tensor

if TYPE_CHECKING:
    from tensord_service.backends.cluster.device import ClusterDevice


class ClusterBackend(Backend):
    """Offers the `cluster` device if there is one, and otherwise explains why there is not."""

    def __init__(self, host: Device, device: "ClusterDevice | None") -> None:
        self._host, self._device = host, device

    def register(self, dispatcher: Dispatcher) -> None:
        kernel = Kernel("cluster.tasks", self._run)
        for op in BACKEND_OPS:
            dispatcher.register(op, DispatchKey.Cluster, kernel)

    def devices(self) -> Sequence[Device]:
        return [self._device] if self._device else []

    def find(self, name: str) -> Device | None:
        if name == NAME and self._device is None:
            raise DeviceError(f"the device '{NAME}' is not available: the service was started without --scheduler")
        return self._device if name == NAME else None

    def _run(self, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
        from tensord_service.backends.cluster import kernel  # Dask is optional, and slow to import

        assert self._device is not None
        return kernel.run(self._device, self._host, op, arguments)
