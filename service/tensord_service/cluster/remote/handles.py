"""The API server's placeholders for a tensor that is on a worker, and for a device that only workers have."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

from distributed import Future

from tensord.spec.dtypes import Array, bool_
from tensord.spec.errors import DeviceError
from tensord_service.backends.cluster.connection import is_lost
from tensord_service.backends.cluster.spool import Spooled
from tensord_service.cluster.remote.payloads import TensorMetadata
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import NO_KEYS, DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes.masked.tensor import Masked
from tensord_service.shapes.meta import ShapeMeta

Source: TypeAlias = list[Spooled]  # an upload's data and its mask


class RemoteData:
    """The `data` of a tensor that is on a worker. `address` is that worker's last known address.

    If the tensor was an upload, `source` lets it be sent again after the worker dies.
    """

    def __init__(self, future: Future, metadata: TensorMetadata) -> None:
        stored_elements = math.prod(
            [size for size, stride in zip(metadata.shape, metadata.strides, strict=True) if stride]
        )
        self.future, self.address = future, ""
        self.allocation = Allocation(MemoryCounter(), stored_elements * metadata.dtype.itemsize)
        self.source: Source | None = None

    @property
    def is_lost(self) -> bool:
        return is_lost(self.future)


def handle(metadata: TensorMetadata, remote: RemoteData | None = None, keys: DispatchKeySet = NO_KEYS) -> Tensor:
    """Return a placeholder for a worker's tensor. It has no allocation, because its memory counts on the worker."""
    meta = ShapeMeta(metadata.shape, metadata.strides)
    plain = Tensor(remote, metadata.dtype, meta, metadata.device, keys)
    return Masked(plain, Tensor(remote, bool_, meta, metadata.device, keys)) if metadata.is_masked else plain


def remote_of(x: object) -> RemoteData | None:
    """Return the `RemoteData` of a tensor that is on a worker, and None for anything else."""
    return x.data if isinstance(x, Tensor) and type(x.data) is RemoteData else None


class RemoteDevice:
    """A device that only workers have. The API server can plan and explain a program for it, but not run one."""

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
