"""A plug-in's array library, once it is imported: the way there and back, and what its failures mean."""

import pkgutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np

from tensord.spec.dtypes import BY_NAME, NAMES, Array, DType
from tensord.spec.errors import MissingKernelError, TensordError
from tensord_service.backends.plug_ins.declaration import Device
from tensord_service.kernels.namespace import Namespace, Native


def _to_numpy(x: Native) -> Array:
    return np.from_dlpack(x, device="cpu") if hasattr(x, "__dlpack__") else np.asarray(x)


class Library:
    def __init__(self, name: str, declared: Device) -> None:
        self._name = name
        held = None if declared.dtypes is None else [d for own, d in BY_NAME.items() if own in declared.dtypes]
        self.to_host: Callable[[Native], Array] = declared.to_numpy or _to_numpy
        self.from_host: Callable[[Array], Native]
        self.dtypes: Collection[DType]
        self.namespace: Namespace | None = None
        if declared.namespace is None:
            assert declared.from_numpy is not None
            self.from_host, self.dtypes = declared.from_numpy, list(NAMES) if held is None else held
        else:
            xp = pkgutil.resolve_name(declared.namespace)
            self.from_host = declared.from_numpy or xp.asarray
            self.namespace = Namespace(name, xp, self.from_host, self.to_host, held)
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
