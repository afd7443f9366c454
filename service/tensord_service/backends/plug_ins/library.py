"""A plug-in's array library, once it is imported: the way there and back, and what its failures mean."""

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


class _Functions:
    """A namespace, in which a missing name is a missing kernel."""

    def __init__(self, namespace: Any, device: str, prefix: str = "") -> None:
        self._namespace, self._device, self._prefix = namespace, device, prefix

    def __getattr__(self, name: str) -> Any:
        if (found := getattr(self._namespace, name, None)) is None:
            raise MissingKernelError(f"the namespace of the device {self._device} has no {self._prefix}{name}")
        found = _Functions(found, self._device, f"{name}.") if name in ("linalg", "fft") and not self._prefix else found
        setattr(self, name, found)
        return found


class PlugInNamespace(Namespace):
    """`from_host` decides the library's device. `name` is for messages."""

    raises_on_failure = False

    def __init__(
        self,
        name: str,
        xp: Any,
        from_host: Callable[[Array], Native],
        to_host: Callable[[Native], Array],
        held: Collection[DType] | None = None,
    ) -> None:
        self.name, self._from_host, self.to_host = name, from_host, to_host
        self.xp = _Functions(xp, name)
        self._device = getattr(from_host(np.zeros(1, bool)), "device", None)  # a Dask array has none
        info = xp.__array_namespace_info__()
        self._finds_nonzero = info.capabilities()["data-dependent shapes"]
        self._max_rank = info.capabilities().get("max dimensions") or MAX_RANK
        if held is None:  # the standard has no half precision, so it lists none
            listed = [BY_NAME[name] for name in info.dtypes(device=self._device) if name in BY_NAME]
            held = [*listed, *[half for half in dtypes.HALVES if hasattr(xp, NAMES[half])]]
        self.dtypes: dict[DType, Any] = {dtype: getattr(xp, name) for dtype, name in NAMES.items() if dtype in held}

    def from_host(self, array: Array) -> Native:
        return self._from_host(array)

    def dtype(self, dtype: DType) -> Any:
        require_held(self.name, dtype, self.dtypes)
        return self.dtypes[dtype]

    def require_rank(self, shape: Shape) -> None:
        if len(shape) > self._max_rank:
            raise TooLargeError(f"the device {self.name} takes at most {self._max_rank} dims, not {len(shape)}")

    def dtype_of(self, x: Native) -> DType:
        found = x.dtype  # which need not be hashable
        for dtype, native in self.dtypes.items():
            if found == native:
                return dtype
        raise DTypeError(f"the device {self.name} made an array of {found}, which is not among its dtypes")

    def flatnonzero(self, mask: Native) -> Native:
        if self._finds_nonzero:
            return super().flatnonzero(mask)
        counts = self.xp.cumulative_sum(self.cast(mask, dtypes.int64))
        total = int(counts[-1]) if mask.shape[0] else 0
        return self.cast(self.xp.searchsorted(counts, self.arange(total), side="right"), dtypes.int64)


def require_held(device: str, dtype: DType, held: Collection[DType]) -> None:
    if dtype not in held:
        raise DTypeError(f"the device {device} has no {NAMES[dtype]}; it has {', '.join(NAMES[d] for d in held)}")


def _to_numpy(x: Native) -> Array:
    return np.from_dlpack(x, device="cpu") if hasattr(x, "__dlpack__") else np.asarray(x)


class Library:
    def __init__(self, name: str, declared: Device) -> None:
        self._name = name
        held = None if declared.dtypes is None else [d for key, d in BY_NAME.items() if key in declared.dtypes]
        self.to_host: Callable[[Native], Array] = declared.to_numpy or _to_numpy
        self.from_host: Callable[[Array], Native]
        self.dtypes: Collection[DType]
        self.namespace: PlugInNamespace | None = None
        if declared.namespace is None:
            assert declared.from_numpy is not None
            self.from_host, self.dtypes = declared.from_numpy, list(NAMES) if held is None else held
        else:
            xp = pkgutil.resolve_name(declared.namespace)
            self.from_host = declared.from_numpy or xp.asarray
            self.namespace = PlugInNamespace(name, xp, self.from_host, self.to_host, held)
            self.dtypes = self.namespace.dtypes

    @contextmanager
    def failures(self) -> Iterator[None]:
        """The standard names no exceptions. These are what libraries raise for a dtype or a size beyond them."""
        try:
            yield
        except TensordError:
            raise
        except (NotImplementedError, TypeError) as error:
            raise MissingKernelError(f"the device {self._name} cannot do this: {error}") from error
        except Exception as error:
            if any(sign in str(error).lower() for sign in ("out of memory", "allocate memory")):
                raise MemoryError from error
            raise
