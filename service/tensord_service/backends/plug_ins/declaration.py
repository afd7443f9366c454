"""The declaration with which a package describes its device. `tensord_service.plug_in` exports it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tensord.spec.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class Device:
    """A device, for a package to publish in the entry point group `tensord.devices` under the device's name.

    It needs a `namespace`, `kernels`, or both. Its functions are not called until the device is first used, and may be
    called from many threads at once. None of them may write to an array that is on the device.
    """

    key: Literal["PrivateUse1", "PrivateUse2", "PrivateUse3"]
    """The dispatch key that the device uses. No two installed devices may use the same one."""

    namespace: str | None = None
    """An Array API namespace, as `module` or `module:attribute`. It is imported when the device is first used."""

    kernels: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Kernels by op name. They are tried first, and may return `NotImplemented` to pass a call to the namespace."""

    from_numpy: Callable[[Array], Any] | None = None
    """Moves a contiguous NumPy array, which it may keep, to the device. The default is the namespace's `asarray`."""

    to_numpy: Callable[[Any], Array] | None = None
    """Converts a device array to a NumPy array. The default uses DLPack, or else `numpy.asarray`."""

    dtypes: Collection[str] | None = None
    """The names of the supported dtypes. The default is those of the namespace, or all dtypes if there is none."""

    cpu_fallback: bool = False
    """Whether a call that the device cannot compute runs on the CPU. Otherwise it raises an error."""
