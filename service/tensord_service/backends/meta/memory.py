"""The state of one dry run: the memory that its tensors would allocate, and symbols for data-dependent sizes."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NoReturn

from tensord.spec.dtypes import DType
from tensord.spec.errors import MissingKernelError, TooLargeError
from tensord.spec.layouts import Layout
from tensord.spec.sizes import Size, require, size_max
from tensord.spec.symbolic.values import is_symbolic, symbol, upper_bound
from tensord_service.backends import Device
from tensord_service.backends.xla import ir
from tensord_service.dispatch import hooks, tracing
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.meta import ShapeMeta

KEYS = DispatchKeySet(DispatchKey.Meta)
STRIDED = (DispatchKey.CPU, DispatchKey.CUDA)  # On other devices, every tensor counts as row-major.
MAX_SYMBOLIC_RANK = 10  # The layout flags compare every pair of dims, which is slow for symbolic sizes.
_PEAK_CASES = 12  # A symbolic peak with more cases than this is replaced by an upper bound.

current: ContextVar["MetaContext | None"] = ContextVar("meta context", default=None)


class NoData:
    """A placeholder for the array of a meta tensor. It only says whether that array would be writable."""

    def __init__(self, is_writable: bool) -> None:
        self.flags = SimpleNamespace(writeable=is_writable)

    def view(self) -> NoReturn:
        raise MissingKernelError("a mode reads its values, and there are none to explain; leave that mode out")


WRITABLE, READ_ONLY = NoData(True), NoData(False)


class MemoryLog(MemoryCounter):
    """A memory counter that only logs each change. Symbolic sizes are summed at the end, when guards are known."""

    def __init__(self) -> None:
        self._changes: list[Size] = []

    def add(self, size: int) -> None:
        self._changes.append(size)

    def peak_bytes(self, simplify: Callable[[Size], Size]) -> Size:
        """Replay the log and return the most bytes that were live at once."""
        live, peak, has_risen, local_peaks = 0, 0, False, set[Size]()
        for change in map(simplify, [*self._changes, -1]):
            if has_risen and (change >= 0) is not True:
                hooks.request.get().check()
                peak = peak if live in local_peaks else upper_bound(size_max(peak, live), _PEAK_CASES)
                local_peaks.add(live)
                has_risen = False
            live, has_risen = live + change, has_risen or (change <= 0) is not True
        return peak


class CopyOrView(Allocation):
    """The memory of a reshape that copies for only some values of a symbol. It counts as a copy, and holds its base."""

    __slots__ = ("base",)
    base: Allocation | None


class MetaContext:
    """Creates the meta tensors of one dry run. Each tensor has the name of the real device that it stands for.

    `reserved_names` are the program's symbols, which new symbols must not reuse.
    """

    def __init__(self, find: Callable[[str], Device], reserved_names: Collection[str]) -> None:
        self.find, self.memory_log = find, MemoryLog()
        self.names: Iterator[str] = iter(())  # The names for the current step's new symbols.
        self.symbols: dict[str, dict[str, Any]] = {}
        self._unused_names = (name for n in itertools.count() if (name := f"u{n}") not in reserved_names)
        self._counts: dict[Hashable, Size] = {}

    def key_of(self, device: str) -> DispatchKey:
        return self.find(device).keys.highest()

    def tensor(self, layout: Layout, dtype: DType, device: str, allocation: Allocation | None, data: Any) -> Tensor:
        """Create a meta tensor. Without an `allocation`, it gets a new one."""
        if len(layout.shape) > MAX_SYMBOLIC_RANK and is_symbolic(*layout.shape, *layout.strides):
            raise TooLargeError(f"a symbolic shape may have {MAX_SYMBOLIC_RANK} dims, not {len(layout.shape)}")
        tensor = Tensor(data, dtype, ShapeMeta(*layout), device, KEYS, allocation)
        tensor.allocation = allocation or Allocation(self.memory_log, tensor.nbytes)
        return tensor

    def input_tensor(self, layout: Layout, dtype: DType, device: str, allocation: Allocation | None) -> Tensor:
        """Create the meta tensor of a program's input, or of a tensor that has been moved to `device`."""
        key = self.key_of(device)
        data = ir.placeholder(layout.shape, dtype) if key is DispatchKey.XLA else WRITABLE
        layout = layout if key in STRIDED else Layout.contiguous(layout.shape)
        return self.tensor(layout, dtype, device, allocation, data)

    def count(self, source: Tensor, quantity: Hashable, maximum: Size) -> Size:
        """Return the symbol for a data-dependent `quantity` of `source`, such as its number of nonzero elements.

        Asking twice gives equal sizes. The key is `source.meta`, which a tensor shares with its copy on the autograd
        tape.
        """
        known_size, name = self._counts.get((source.meta, quantity)), next(self.names, None)
        if name is None and known_size is not None:
            return known_size
        size: Size = symbol(name := name or next(self._unused_names))
        self.symbols.setdefault(name, {"step": tracing.step.get(), "max": maximum})
        require(size <= maximum, lambda: f"{name} cannot be at most {maximum}")
        require(size == self._counts.setdefault((source.meta, quantity), size), str)
        return size
