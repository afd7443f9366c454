"""The backend of one plug-in device."""

from collections.abc import Sequence

from tensord_service.backends import Backend
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.plug_ins.device import PlugInDevice
from tensord_service.backends.plug_ins.kernels import Kernels
from tensord_service.dispatch.dispatcher import Dispatcher


class PlugInBackend(Backend):
    def __init__(self, device: PlugInDevice, cpu: CpuBackend) -> None:
        self._device, self._cpu = device, cpu

    def register(self, dispatcher: Dispatcher) -> None:
        Kernels(self._device, self._cpu, dispatcher).register()

    def devices(self) -> Sequence[PlugInDevice]:
        return [self._device]

    def find(self, name: str) -> PlugInDevice | None:
        return self._device if name == self._device.name else None
