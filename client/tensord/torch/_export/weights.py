"""List a module's weights, and find the service that they belong on."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensord._client.named_tensors import TensorInfo
from tensord.spec.errors import DeviceError
from tensord.torch._device import storage
from tensord.torch._device.targets import is_on_device

# For each tensor that `load` has bound, the name of its value then, and the stored version that this value is.
_loaded = WeakIdKeyDictionary()


class Weight(NamedTuple):
    """A parameter or a buffer, with all the keys that it has in a module. A tied weight has several."""

    tensor: torch.Tensor
    keys: list[str]


def weights_of(module: torch.nn.Module) -> list[Weight]:
    """Return a module's parameters and buffers, including the buffers that its `state_dict` leaves out."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return group_tied(named)


def attributes_of(module: torch.nn.Module) -> list[Weight]:
    """Return the tensors that are plain attributes of a module or its submodules."""
    return group_tied(
        (f"{path}.{name}".lstrip("."), x)
        for path, owner in module.named_modules(remove_duplicate=False)
        for name, x in vars(owner).items()
        if isinstance(x, torch.Tensor)
    )


def group_tied(named: Iterable[tuple[str, torch.Tensor]]) -> list[Weight]:
    weights: dict[int, Weight] = {}
    for key, x in named:
        weights.setdefault(id(x), Weight(x, [])).keys.append(key)
    return list(weights.values())


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device | None:
    """Return the tensord device that some of these tensors are on, if there is one."""
    devices = {x.device for x in tensors if is_on_device(x)}
    if len(devices) > 1:
        raise DeviceError(f"the module is on {' and '.join(sorted(map(str, devices)))}; move it to one of them")
    return next(iter(devices), None)


def note_loaded(x: torch.Tensor, info: TensorInfo) -> None:
    _loaded[x.untyped_storage()] = _value_name(x), info


def is_stored_as(x: torch.Tensor, info: TensorInfo | None) -> bool:
    """Return whether a tensor was bound to this version of a named tensor, and has not changed since."""
    return is_on_device(x) and _loaded.get(x.untyped_storage()) == (_value_name(x), info)


def _value_name(x: torch.Tensor) -> str:
    return storage.to_remote(x)._current_value().name  # type: ignore[attr-defined, no-any-return]
