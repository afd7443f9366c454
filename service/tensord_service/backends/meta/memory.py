"""One explanation's tensors: what they would allocate, and the symbols of the sizes that depend on data."""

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
MAX_SYMBOLIC_RANK = 10  # the flags compare every pair of dims
_PEAK_CASES = 12

current: ContextVar["MetaContext | None"] = ContextVar("sketch", default=None)


class NoData:
    """Stands for an array, as far as the runner looks at one."""

    def __init__(self, is_writable: bool) -> None:
        self.flags = SimpleNamespace(writeable=is_writable)

    def view(self) -> NoReturn:
        raise MissingKernelError("a mode reads its values, and there are none to explain; leave that mode out")


WRITABLE, READ_ONLY = NoData(True), NoData(False)


class MemoryLog(MemoryCounter):
    """It only lists the changes. Symbolic ones are best added up at the end, when the guards are known."""

    def __init__(self) -> None:
        self._changes: list[Size] = []

    def add(self, size: int) -> None:
        self._changes.append(size)

    def peak_bytes(self, simplified: Callable[[Size], Size]) -> Size:
        live, peak, has_risen, tops = 0, 0, False, set[Size]()
        for change in map(simplified, [*self._changes, -1]):
            if has_risen and (change >= 0) is not True:
                hooks.request.get().check()
                peak = peak if live in tops else upper_bound(size_max(peak, live), _PEAK_CASES)
                tops.add(live)
                has_risen = False
            live, has_risen = live + change, has_risen or (change <= 0) is not True
        return peak


class CopyOrView(Allocation):
    """Where that depends on a symbol, the result counts as a copy, and also keeps its base alive."""

    __slots__ = ("base",)
    base: Allocation | None


class MetaContext:
    """A tensor here has the name of the device that it stands for. `taken` are the program's own symbols."""

    def __init__(self, find: Callable[[str], Device], taken: Collection[str]) -> None:
        self.find, self.memory_log = find, MemoryLog()
        self.names: Iterator[str] = iter(())  # for the current step's new symbols
        self.symbols: dict[str, dict[str, Any]] = {}
        self._unused = (name for n in itertools.count() if (name := f"u{n}") not in taken)
        self._counts: dict[Hashable, Size] = {}

    def key_of(self, device: str) -> DispatchKey:
        return self.find(device).keys.highest()

    def tensor(self, layout: Layout, dtype: DType, device: str, allocation: Allocation | None, data: Any) -> Tensor:
        if len(layout.shape) > MAX_SYMBOLIC_RANK and is_symbolic(*layout.shape, *layout.strides):
            raise TooLargeError(f"a symbolic shape may have {MAX_SYMBOLIC_RANK} dims, not {len(layout.shape)}")
        made = Tensor(data, dtype, ShapeMeta(*layout), device, KEYS, allocation)
        made.allocation = allocation or Allocation(self.memory_log, made.nbytes)
        return made

    def input_tensor(self, layout: Layout, dtype: DType, device: str, allocation: Allocation | None) -> Tensor:
        """Create the meta tensor of a program's input, or of a tensor that has been moved to `device`."""
        key = self.key_of(device)
        data = ir.placeholder(layout.shape, dtype) if key is DispatchKey.XLA else WRITABLE
        return self.tensor(
            layout if key in STRIDED else Layout.contiguous(layout.shape), dtype, device, allocation, data
        )

    def count(self, source: Tensor, what: Hashable, most: Size) -> Size:
        """A tensor and its copy on the tape share their `meta`."""
        known, name = self._counts.get((source.meta, what)), next(self.names, None)
        if name is None and known is not None:
            return known
        size: Size = symbol(name := name or next(self._unused))
        self.symbols.setdefault(name, {"step": tracing.step.get(), "max": most})
        require(size <= most, lambda: f"{name} cannot be at most {most}")
        require(size == self._counts.setdefault((source.meta, what), size), str)
        return size
