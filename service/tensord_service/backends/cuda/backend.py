"""The `cuda` and `cuda:N` devices. The kernels are registered whether or not there is a card."""

import re
import threading
from collections.abc import Callable, Sequence

from tensord.spec import ops
from tensord.spec.buffers import BufferPool
from tensord.spec.errors import DeviceError, show
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.backends.cuda import scan_plan
from tensord_service.backends.cuda.device import CudaDevice
from tensord_service.backends.cuda.driver import Driver, find_drivers
from tensord_service.backends.cuda.scans import Scan
from tensord_service.dispatch import tracing
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import Kernel
from tensord_service.dispatch.tensor import Tensor

_NAME = re.compile(r"cuda(?::([0-9]{1,4}))?")


class CudaBackend:
    def __init__(self, pool: BufferPool, find: Callable[[], Sequence[Driver]] = find_drivers) -> None:
        self._pool, self._find = pool, find
        self._cards: list[CudaDevice] | None = None
        self._missing = "there is no NVIDIA card"
        self._lock = threading.Lock()

    def register(self, dispatcher: Dispatcher) -> None:
        for name in scan_plan.RULES:
            dispatcher.register(ops.OPS[name], DispatchKey.CUDA, Kernel("cuda.scan", _scan))

    def devices(self) -> Sequence[CudaDevice]:
        """The first call imports CuPy and looks for cards. The first card is `cuda`, and answers to `cuda:0` too."""
        if self._cards is None:
            with self._lock:
                if self._cards is None:
                    try:
                        drivers = self._find()
                    except DeviceError as error:
                        drivers, self._missing = [], error.detail
                    self._cards = [
                        CudaDevice(f"cuda:{i}" if i else "cuda", d, self._pool) for i, d in enumerate(drivers)
                    ]
        return self._cards

    def find(self, name: str) -> CudaDevice | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        cards, index = self.devices(), int(match[1] or 0)
        if index >= len(cards):
            reason = f"the cards are {', '.join(card.name for card in cards)}" if cards else self._missing
            raise DeviceError(f"the device {show(name)} is not available: {reason}")
        return cards[index]

    def close(self) -> None:
        for card in self._cards or ():
            card.close()


def _scan(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    scan = Scan(op, arguments)

    def run() -> list[Tensor]:
        results = scan.launch()
        scan.card.driver.mark()()  # so that the kernel's time, and any failure, belong to this op
        return results

    if tracing.is_active():
        tracing.annotate(op, path=scan.path, casts=scan.casts)
    return scan.card.run(run)
