"""The device of a plug-in, which moves arrays to and from the plug-in's library and wraps them as tensors."""

import logging
import threading
from collections import Counter
from typing import Any

import numpy as np

from tensord.spec.dtypes import NAMES, Array, DType, to_double
from tensord.spec.errors import DeviceError
from tensord.spec.layouts import Layout
from tensord.spec.ops.definition import Op
from tensord_service import backends
from tensord_service.backends.plug_ins.declaration import Device
from tensord_service.backends.plug_ins.library import Library, require_dtype
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import SINGLE_PRECISION_DEVICES, Tensor
from tensord_service.kernels.namespace import Native
from tensord_service.shapes.meta import ShapeMeta

_log = logging.getLogger("tensord")


class PlugInDevice(backends.Device):
    def __init__(self, name: str, package: str, declared: Device) -> None:
        self.name, self.package, self.declared, self.key = name, package, declared, DispatchKey[declared.key]
        self.keys = DispatchKeySet(self.key)
        self._usage, self._fallbacks, self._lock = MemoryCounter(), Counter[str](), threading.Lock()
        self._library: Library | None = None

    def upload(self, array: Array) -> Tensor:
        library = self.library()
        require_dtype(self.name, array.dtype, library.dtypes)
        if library.namespace:
            library.namespace.require_rank(array.shape)
        with library.translate_errors():
            return self.wrap(library.from_host(np.array(array, order="C")), array.dtype)

    def download(self, tensor: Tensor) -> Array:
        library = self.library()
        with library.translate_errors():
            array = np.asarray(library.to_host(tensor.data))
        if (array.dtype, array.shape) != (tensor.dtype, tensor.shape):
            raise RuntimeError(f"{self.package} returned {array.dtype} {array.shape} for {tensor.dtype} {tensor.shape}")
        return array

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "package": self.package,
            "key": self.key.name,
            "dtypes": [NAMES[dtype] for dtype in self.library().dtypes],
            "memory": {"live": self._usage.live, "peak": self._usage.peak},
            **({"cpu_fallbacks": dict(self._fallbacks)} if self.declared.cpu_fallback else {}),
        }

    def count_fallback(self, op: Op) -> None:
        with self._lock:
            self._fallbacks[op.name] += 1

    def library(self) -> Library:
        """Return the plug-in's array library. The first call imports it."""
        if self._library is None:
            with self._lock:
                try:
                    self._library = self._library or self._start()
                except Exception as error:
                    _log.warning("The device %s did not start: %r", self.name, error)
                    raise DeviceError(f"the device {self.name}, of {self.package}, did not start: {error}") from error
        return self._library

    def _start(self) -> Library:
        declared, library = self.declared, Library(self.name, self.declared)
        can_cast = declared.namespace or declared.cpu_fallback or "astype" in declared.kernels
        if not (can_cast and all(to_double(dtype) in library.dtypes for dtype in library.dtypes)):
            SINGLE_PRECISION_DEVICES.add(self.name)
        return library

    def wrap(self, array: Native, dtype: DType, shared: Allocation | None = None) -> Tensor:
        """Wrap an array as a tensor. The standard has no strides, so every tensor counts as contiguous."""
        shape = tuple(map(int, array.shape))
        tensor = Tensor(array, dtype, ShapeMeta(*Layout.contiguous(shape)), self.name, self.keys)
        tensor.allocation = shared or Allocation(self._usage, tensor.nbytes)
        return tensor
