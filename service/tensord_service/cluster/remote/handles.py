"""What stands on the API server for a tensor on a worker, and for a device that only workers have."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

from distributed import Future

from tensord.spec.dtypes import Array, bool_
from tensord.spec.errors import DeviceError
from tensord_service.backends.cluster.connection import is_lost
from tensord_service.backends.cluster.spool import Spooled
from tensord_service.cluster.remote.payloads import Kind
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import NO_KEYS, DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes.masked.tensor import Masked
from tensord_service.shapes.meta import ShapeMeta
from tensord_service.state.storage.entries import Entry

Source: TypeAlias = Entry | list[Spooled]  # a named tensor, or an upload's data and its mask


class Remote:
    """A handle's `data`. `host` is the address of the worker that it was last seen on."""

    def __init__(self, future: Future, kind: Kind) -> None:
        distinct = math.prod([size for size, stride in zip(kind.shape, kind.strides, strict=True) if stride])
        self.future, self.host, self.size = future, "", Allocation(MemoryCounter(), distinct * kind.dtype.itemsize)
        self.source: Source | None = None

    @property
    def is_lost(self) -> bool:
        return is_lost(self.future)


def handle(kind: Kind, remote: Remote | None = None, keys: DispatchKeySet = NO_KEYS) -> Tensor:
    """It has no allocation, since its memory counts on the worker."""
    meta = ShapeMeta(kind.shape, kind.strides)
    plain = Tensor(remote, kind.dtype, meta, kind.device, keys)
    return Masked(plain, Tensor(remote, bool_, meta, kind.device, keys)) if kind.is_masked else plain


def remote_of(x: object) -> Remote | None:
    return x.data if isinstance(x, Tensor) and type(x.data) is Remote else None


class StandIn:
    """It lets a program be checked and explained here."""

    def __init__(self, name: str, key: str) -> None:
        self.name, self.keys = name, DispatchKeySet(DispatchKey[key])

    def upload(self, array: Array) -> NoReturn:
        self.refuse()

    def materialize(self, tensors: Sequence[Tensor]) -> NoReturn:
        self.refuse()

    def download(self, tensor: Tensor) -> NoReturn:
        self.refuse()

    def retain(self, tensor: Tensor) -> NoReturn:
        self.refuse()

    def describe(self) -> dict[str, Any]:
        return {"name": self.name}

    def capacity(self) -> None:
        return None

    def trim(self, limit: int) -> int:
        return 0

    def refuse(self) -> NoReturn:
        raise DeviceError(f"only workers have the device {self.name}, and this program runs on the API server")
