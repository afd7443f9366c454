"""What a package declares about its device. `tensord_service.plug_in` makes it public."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tensord.spec.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class Device:
    """A device for the entry point group `tensord.devices`. The entry point's name is the device's.

    It needs a `namespace`, or `kernels`, or both. Its functions are first called when the device is first used, and
    from many threads at once. None of them may write to an array that lies on the device.
    """

    key: Literal["PrivateUse1", "PrivateUse2", "PrivateUse3"]
    """The dispatch key that it claims."""

    namespace: str | None = None
    """An Array API namespace, as `module` or `module:attribute`. It is imported when the device is first used."""

    kernels: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """By the op's name. They come before the namespace, and may give `NotImplemented` to leave a call to it."""

    from_numpy: Callable[[Array], Any] | None = None
    """Gets a contiguous array, which it may keep. By default the namespace's `asarray`."""

    to_numpy: Callable[[Any], Array] | None = None
    """By default through DLPack, or else `numpy.asarray`."""

    dtypes: Collection[str] | None = None
    """Those that it holds. By default what the namespace has, and without one, all."""

    cpu_fallback: bool = False
    """Whether what the device cannot compute runs on the CPU. If not, it is refused."""
