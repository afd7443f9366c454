"""The service and the device behind each index of `tensord:N`."""

import threading

import torch

from tensord._lazy.session import Device
from tensord.spec.errors import DeviceError
from tensord.torch._device.streams import Stream

DEVICE_TYPE = "tensord"
_MAX_TARGETS = 127  # PyTorch stores a device's index in a signed byte.


class Target:
    """A device of a service, as PyTorch knows it."""

    def __init__(self, index: int, device: Device, stream: Stream) -> None:
        self.torch_device = torch.device(DEVICE_TYPE, index)
        self.device, self.stream = device, stream


targets: list[Target] = []
_lock = threading.Lock()


def is_on_device(x: object) -> bool:
    """Return whether this is a tensor on one of our devices, or a fake tensor that stands for one."""
    return isinstance(x, torch.Tensor) and x.device.type == DEVICE_TYPE


def target_for(device: Device) -> Target:
    """Return the target of a service's device. A new one takes the next index, or at last a closed connection's."""
    with _lock:
        siblings = [target for target in targets if target.device.session is device.session]
        for target in siblings:
            if target.device is device:
                return target

        index = len(targets)
        if index == _MAX_TARGETS:
            index = next((at for at, target in enumerate(targets) if target.device.session.is_closed), index)
        if index == _MAX_TARGETS:
            raise DeviceError(f"PyTorch allows {_MAX_TARGETS} devices; close a connection that is no longer used")
        target = Target(index, device, siblings[0].stream if siblings else Stream(device.session))
        targets[index : index + 1] = [target]
        return target


def target_of(device: torch.device) -> Target:
    """Return the target of a PyTorch device. One without an index is the first."""
    if (index := device.index or 0) >= len(targets):
        raise DeviceError(f"there is no device {device}; use one that tensord.torch.device() has returned")
    return targets[index]
