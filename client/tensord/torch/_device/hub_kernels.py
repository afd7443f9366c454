"""Turn off the native kernels of a model from transformers when it moves to the device.

`from_pretrained` picks them for the device that the model is loaded on, and `train` and `eval` pick them again, which
fails for a type of device that transformers does not know. So does turning them off, which must therefore come first.
"""

import functools
from typing import Any

import torch

from tensord.torch._device.targets import DEVICE_TYPE


def register() -> None:
    """Wrap `Module.to`, which has no hook."""
    move = torch.nn.Module.to

    @functools.wraps(move)
    def to(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if device is not None and device.type == DEVICE_TYPE:
            turn_off(module)
        return move(module, *args, **kwargs)

    torch.nn.Module.to = to


def turn_off(module: torch.nn.Module) -> None:
    for part in module.modules():
        if hasattr(type(part), "reset_kernels") and getattr(part, "use_kernels", False):
            part.reset_kernels()
