"""What is sent to a worker dies with it. So the API server keeps uploads on its disk, while they are in use."""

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

_BLOCK, _PIECE = 4096, 1 << 20
_is_counted = ContextVar("whether what is spooled counts against a quota", default=True)


class Spooled:
    """An array's elements in row-major order. The file goes when this object does."""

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


class Runs:
    """Uploads, end to end. It is a tree, so that joining some takes no more memory than naming them does."""

    def __init__(self, *parts: "Runs | Spooled") -> None:
        self._parts = parts
        self.count: int = sum([part.count if isinstance(part, Runs) else 1 for part in parts])

    def listed(self) -> list[Spooled]:
        found, unseen = [], [*reversed(self._parts)]
        while unseen:
            if isinstance(part := unseen.pop(), Runs):
                unseen += reversed(part._parts)
            else:
                found.append(part)
        return found


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For the copy of a named tensor, which is in its tenant's quota already."""
    token = _is_counted.set(False)
    try:
        yield
    finally:
        _is_counted.reset(token)


class Spool:
    """`lend` counts bytes against a tenant's disk quota, or refuses them. A negative number gives them back."""

    def __init__(self, folder: Path, lend: Callable[[str, int], None]) -> None:
        self._folder, self._lend, self._numbers = folder, lend, itertools.count()
        shutil.rmtree(folder, ignore_errors=True)  # no ref outlives the service

    def put(self, array: Array, tenant: str) -> Spooled:
        self._lend(tenant, footprint := (-(-array.nbytes // _BLOCK) + 1) * _BLOCK * _is_counted.get())
        spooled = Spooled(self._folder / str(next(self._numbers)), array.shape, array.dtype)
        remove = weakref.finalize(spooled, self._remove, spooled.path, tenant, footprint)
        try:
            self._folder.mkdir(exist_ok=True)
            with spooled.path.open("wb") as file:
                for box in boxes(array.shape, _PIECE) if array.size else ():
                    file.write(np.ascontiguousarray(array[box.slices]).reshape(-1).view(np.uint8).data)
        except OSError as error:
            remove()
            descriptors.raise_if_ran_out(error)
            raise StorageError(f"the service's disk failed ({error.strerror}); nothing was kept") from None
        return spooled

    def _remove(self, path: Path, tenant: str, footprint: int) -> None:
        self._lend(tenant, -footprint)
        with contextlib.suppress(OSError):
            path.unlink()
