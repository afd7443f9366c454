"""A plug-in's imported array library: its namespace, its conversions to and from NumPy, and its errors."""

import pkgutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import BY_NAME, NAMES, Array, DType
from tensord.spec.errors import DTypeError, MissingKernelError, TensordError, TooLargeError
from tensord.spec.sizes import MAX_RANK, Shape
from tensord_service.backends.plug_ins.declaration import Device
from tensord_service.kernels.namespace import Namespace, Native


class _CheckedModule:
    """Wraps an Array API module so that a missing function raises `MissingKernelError`."""

    def __init__(self, namespace: Any, device: str, prefix: str = "") -> None:
        self._namespace, self._device, self._prefix = namespace, device, prefix

    def __getattr__(self, name: str) -> Any:
        if (attribute := getattr(self._namespace, name, None)) is None:
            raise MissingKernelError(f"the namespace of the device {self._device} has no {self._prefix}{name}")
        if name in ("linalg", "fft") and not self._prefix:
            attribute = _CheckedModule(attribute, self._device, f"{name}.")
        setattr(self, name, attribute)
        return attribute


class PlugInNamespace(Namespace):
    """The namespace of a plug-in. New arrays go on the device that `from_host` uses. `name` is for error messages."""

    raises_on_failure = False

    def __init__(
        self,
        name: str,
        xp: Any,
        from_host: Callable[[Array], Native],
        to_host: Callable[[Native], Array],
        supported: Collection[DType] | None = None,
    ) -> None:
        self.name, self._from_host, self.to_host = name, from_host, to_host
        self.xp = _CheckedModule(xp, name)
        self._device = getattr(from_host(np.zeros(1, bool)), "device", None)  # A Dask array has no device.
        info = xp.__array_namespace_info__()
        self._has_nonzero = info.capabilities()["data-dependent shapes"]
        self._max_rank = info.capabilities().get("max dimensions") or MAX_RANK
        if supported is None:  # The standard has no half precision, so `info` does not list it.
            listed = [BY_NAME[name] for name in info.dtypes(device=self._device) if name in BY_NAME]
            supported = [*listed, *[half for half in dtypes.HALVES if hasattr(xp, NAMES[half])]]
        self.dtypes: dict[DType, Any] = {
            dtype: getattr(xp, name) for dtype, name in NAMES.items() if dtype in supported
        }

    def from_host(self, array: Array) -> Native:
        return self._from_host(array)

    def dtype(self, dtype: DType) -> Any:
        require_dtype(self.name, dtype, self.dtypes)
        return self.dtypes[dtype]

    def require_rank(self, shape: Shape) -> None:
        if len(shape) > self._max_rank:
            raise TooLargeError(f"the device {self.name} takes at most {self._max_rank} dims, not {len(shape)}")

    def dtype_of(self, x: Native) -> DType:
        native_dtype = x.dtype  # A library's dtype need not be hashable, so it cannot be looked up in a dict.
        for dtype, native in self.dtypes.items():
            if native_dtype == native:
                return dtype
        raise DTypeError(f"the device {self.name} made an array of {native_dtype}, which is not among its dtypes")

    def flatnonzero(self, mask: Native) -> Native:
        if self._has_nonzero:
            return super().flatnonzero(mask)
        counts = self.xp.cumulative_sum(self.cast(mask, dtypes.int64))
        total = int(counts[-1]) if mask.shape[0] else 0
        return self.cast(self.xp.searchsorted(counts, self.arange(total), side="right"), dtypes.int64)


def require_dtype(device: str, dtype: DType, supported: Collection[DType]) -> None:
    if dtype not in supported:
        raise DTypeError(f"the device {device} has no {NAMES[dtype]}; it has {', '.join(NAMES[d] for d in supported)}")


def _to_numpy(x: Native) -> Array:
    return np.from_dlpack(x, device="cpu") if hasattr(x, "__dlpack__") else np.asarray(x)


class Library:
    """A plug-in's declaration, with its namespace imported and its defaults filled in."""

    def __init__(self, name: str, declared: Device) -> None:
        self._name = name
        supported = None if declared.dtypes is None else [d for key, d in BY_NAME.items() if key in declared.dtypes]
        self.to_host: Callable[[Native], Array] = declared.to_numpy or _to_numpy
        self.from_host: Callable[[Array], Native]
        self.dtypes: Collection[DType]
        self.namespace: PlugInNamespace | None = None
        if declared.namespace is None:
            assert declared.from_numpy is not None
            self.from_host, self.dtypes = declared.from_numpy, list(NAMES) if supported is None else supported
        else:
            xp = pkgutil.resolve_name(declared.namespace)
            self.from_host = declared.from_numpy or xp.asarray
            self.namespace = PlugInNamespace(name, xp, self.from_host, self.to_host, supported)
            self.dtypes = self.namespace.dtypes

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Translate what libraries raise for an unsupported dtype or size. The standard names no exceptions."""
        try:
            yield
        except TensordError:
            raise
        except (NotImplementedError, TypeError) as error:
            raise MissingKernelError(f"the device {self._name} cannot do this: {error}") from error
        except Exception as error:
            if any(phrase in str(error).lower() for phrase in ("out of memory", "allocate memory")):
                raise MemoryError from error
            raise
