"""Move tensors to and from devices. A masked tensor moves as two tensors, its data and its mask."""

from collections.abc import Callable, Iterable

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord_service.backends import Device
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes.masked.tensor import Masked


def parts(x: Tensor) -> tuple[Tensor, ...]:
    """Return the plain tensors that hold a tensor's memory: itself, or its data and its mask."""
    return (x.plain, x.mask) if isinstance(x, Masked) else (x,)


def upload(device: Device, array: Array) -> Tensor:
    data, mask = missing.split(array)
    return device.upload(data) if mask is None else Masked(device.upload(data), device.upload(mask))


def materialize(find_device: Callable[[str], Device], results: Iterable[Tensor]) -> None:
    """Have lazy devices compute these results, and any other pending op that could fail."""
    by_device: dict[str, list[Tensor]] = {name: [] for name in tracing.unchecked_ops.get() or ()}
    for x in results:
        by_device.setdefault(x.device, []).extend(parts(x))
    for name, tensors in by_device.items():
        find_device(name).materialize(tensors)


def download(device: Device, x: Tensor) -> Array:
    if isinstance(x, Masked):
        return missing.join(device.download(x.plain), device.download(x.mask))
    return device.download(x)


def retain(device: Device, x: Tensor) -> Tensor:
    """Prepare a tensor to outlive its request. It is detached, since a tape lasts for only one request."""
    x = x.detached()
    return Masked(device.retain(x.plain), device.retain(x.mask)) if isinstance(x, Masked) else device.retain(x)
