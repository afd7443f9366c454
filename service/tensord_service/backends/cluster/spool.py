"""Keep uploads on the API server's disk while they are in use, so that they can be sent again if a worker dies."""

import contextlib
import itertools
import math
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from tensord.spec.boxes import boxes
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import StorageError
from tensord.spec.sizes import Shape
from tensord_service import descriptors

_DISK_BLOCK, _WRITE_ELEMENTS = 4096, 1 << 20
_is_counted = ContextVar("whether what is spooled counts against a quota", default=True)


class Spooled:
    """A file with an array's elements in row-major order. It is deleted when this object is collected."""

    def __init__(self, path: Path, shape: Shape, dtype: DType) -> None:
        self.path, self.shape, self.dtype, self.size = path, shape, dtype, math.prod(shape)

    def read_into(self, flat: Array, start: int) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(start * self.dtype.itemsize)
                if file.readinto(flat.view(np.uint8).data) != flat.nbytes:
                    raise OSError(0, "a file is cut short")
        except OSError as error:
            descriptors.raise_if_ran_out(error)
            raise StorageError(f"the service's disk failed ({error.strerror}); send the tensor again") from None

    def read(self) -> Array:
        self.read_into(flat := np.empty(self.size, self.dtype), 0)
        return flat.reshape(self.shape)


class Uploads:
    """A concatenation of uploads. It is a tree, so that joining two takes constant memory."""

    def __init__(self, *parts: "Uploads | Spooled") -> None:
        self._parts = parts
        self.count: int = sum([part.count if isinstance(part, Uploads) else 1 for part in parts])

    def flatten(self) -> list[Spooled]:
        """Return the uploads in order."""
        uploads, stack = [], [*reversed(self._parts)]
        while stack:
            if isinstance(part := stack.pop(), Uploads):
                stack += reversed(part._parts)
            else:
                uploads.append(part)
        return uploads


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Spool without charging a quota. This is for the copy of a named tensor, which is already charged."""
    token = _is_counted.set(False)
    try:
        yield
    finally:
        _is_counted.reset(token)


class Spool:
    """The folder of spooled uploads.

    `reserve_quota` charges bytes to a tenant's disk quota, or raises an error. A negative number refunds them.
    """

    def __init__(self, folder: Path, reserve_quota: Callable[[str, int], None]) -> None:
        self._folder, self._reserve_quota, self._numbers = folder, reserve_quota, itertools.count()
        shutil.rmtree(folder, ignore_errors=True)  # no ref outlives the service

    def put(self, array: Array, tenant: str) -> Spooled:
        """Write an array to a new file, which is charged to the tenant."""
        footprint = (-(-array.nbytes // _DISK_BLOCK) + 1) * _DISK_BLOCK * _is_counted.get()
        self._reserve_quota(tenant, footprint)
        spooled = Spooled(self._folder / str(next(self._numbers)), array.shape, array.dtype)
        remove = weakref.finalize(spooled, self._remove, spooled.path, tenant, footprint)
        try:
            self._folder.mkdir(exist_ok=True)
            with spooled.path.open("wb") as file:
                for box in boxes(array.shape, _WRITE_ELEMENTS) if array.size else ():
                    file.write(np.ascontiguousarray(array[box.slices]).reshape(-1).view(np.uint8).data)
        except OSError as error:
            remove()
            descriptors.raise_if_ran_out(error)
            raise StorageError(f"the service's disk failed ({error.strerror}); nothing was kept") from None
        return spooled

    def _remove(self, path: Path, tenant: str, footprint: int) -> None:
        self._reserve_quota(tenant, -footprint)
        with contextlib.suppress(OSError):
            path.unlink()
