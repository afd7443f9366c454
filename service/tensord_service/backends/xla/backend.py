"""The `xla` device."""

from collections.abc import Sequence

from tensord_service.backends import Device
from tensord_service.dispatch.dispatcher import Dispatcher


class XlaBackend:
    def register(self, dispatcher: Dispatcher) -> None:
        pass

    def devices(self) -> Sequence[Device]:
        return []

    def find(self, name: str) -> Device | None:
        return None

    def close(self) -> None:
        pass
