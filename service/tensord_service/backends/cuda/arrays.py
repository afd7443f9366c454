"""CuPy as a card's array library, for the default kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import OutOfMemoryError
from tensord.spec.sizes import Shape
from tensord_service.backends.cuda import namespace, ufuncs
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.overrides.arrays import Arrays, Pointwise
from tensord_service.shapes.meta import ShapeMeta

if TYPE_CHECKING:
    from tensord_service.backends.cuda.device import CudaDevice

T = TypeVar("T")


class CupyArrays(Arrays):
    def __init__(self, card: "CudaDevice") -> None:
        import array_api_compat.cupy
        import cupy
        import cupyx

        self._card, self._cupy, self._cupyx = card, cupy, cupyx
        self.xp = namespace.mended(array_api_compat.cupy)

    def run(self, work: Callable[[], T]) -> T:
        try:
            return self._card.run(work)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._card.name} has no room: {error}") from None

    def unwrap(self, tensor: Tensor) -> Any:
        meta, size = tensor.meta, tensor.dtype.itemsize
        if not meta.numel:
            return self._cupy.empty(meta.sizes, tensor.dtype)
        start = tensor.data.memory + meta.storage_offset * size
        # CuPy checks that the strides stay inside the memory, as if none were negative. So flip those dims afterwards.
        start += size * sum([(n - 1) * s for n, s in zip(meta.sizes, meta.strides, strict=True) if s < 0])
        array = self._cupy.ndarray(meta.sizes, tensor.dtype, start, [abs(s) * size for s in meta.strides])
        if min(meta.strides, default=0) < 0:
            return array[tuple([slice(None, None, -1 if s < 0 else 1) for s in meta.strides])]
        return array

    def wrap(self, array: Any, sources: Sequence[Tensor] = ()) -> Tensor:
        array = self._cupy.asarray(array) if array.size else self._cupy.empty(array.shape, array.dtype)
        block, size = array.data.mem, array.itemsize
        strides = tuple([stride // size for stride in array.strides])
        meta = ShapeMeta(array.shape, strides, (array.data.ptr - block.ptr) // size)
        for source in sources:
            if source.data.memory.mem is block:
                return self._card.tensor(source.data.memory, array.dtype, meta, source.allocation)
        return self._card.tensor(self._cupy.cuda.MemoryPointer(block, 0), array.dtype, meta)

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return self._cupy.empty(shape, dtype)

    def from_host(self, array: Array) -> Any:
        """CuPy makes a 0-d array by filling it, and fills in 0 for -0.0."""
        return self._cupy.asarray(array if array.ndim else array[None]).reshape(array.shape)

    def ufunc(self, name: str, dtype: DType) -> Any:
        return ufuncs.find(name, dtype)

    def map(self, function: Pointwise, operands: Sequence[Any], shape: Shape, dtype: DType, out: Any) -> Any:
        if not isinstance(function, self._cupy.ufunc):  # only a ufunc is sure to take NumPy's scalars
            operands = [self.from_host(np.asarray(x)) if isinstance(x, np.generic) else x for x in operands]
        return function(*operands, out=out)

    def add_at(self, x: Any, key: tuple[Any, ...], values: Any) -> None:
        """A card has atomic sums for a few dtypes only."""
        if x.dtype in dtypes.FLOATS:
            self._cupy.add.at(x, key, values)
            return
        parts = [(x.real, values.real), (x.imag, values.imag)] if x.dtype in dtypes.COMPLEXES else [(x, values)]
        for part, added in parts:
            wide = part.astype(dtypes.uint64 if x.dtype in dtypes.INTEGERS else part.dtype, order="C")
            self._cupy.add.at(wide, key, added.astype(wide.dtype))
            part[...] = wide

    def raising_linalg_errors(self) -> AbstractContextManager[object]:
        raising: AbstractContextManager[object] = self._cupyx.errstate(linalg="raise")
        return raising
