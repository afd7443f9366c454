"""Tensors on their way to a device and back. A masked one is two tensors there."""

from collections.abc import Callable, Iterable

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord_service.backends import Device
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes.masked.tensor import Masked


def parts(x: Tensor) -> tuple[Tensor, ...]:
    return (x.plain, x.mask) if isinstance(x, Masked) else (x,)


def upload(device: Device, array: Array) -> Tensor:
    data, mask = missing.split(array)
    return device.upload(data) if mask is None else Masked(device.upload(data), device.upload(mask))


def finish(find: Callable[[str], Device], results: Iterable[Tensor]) -> None:
    by_device: dict[str, list[Tensor]] = {name: [] for name in tracing.unchecked_ops.get() or ()}
    for x in results:
        by_device.setdefault(x.device, []).extend(parts(x))
    for name, tensors in by_device.items():
        find(name).materialize(tensors)


def download(device: Device, x: Tensor) -> Array:
    if isinstance(x, Masked):
        return missing.join(device.download(x.plain), device.download(x.mask))
    return device.download(x)


def retain(device: Device, x: Tensor) -> Tensor:
    """A tape lives for one request, so what outlives that is detached."""
    x = x.detached()
    return Masked(device.retain(x.plain), device.retain(x.mask)) if isinstance(x, Masked) else device.retain(x)
