"""The module `torch.tensord`, in which PyTorch looks for what `torch.cuda` has for a GPU."""

import contextlib
from typing import Any

import torch

from tensord.torch._device.targets import target_of, targets

_initialized = True  # Activation checkpointing saves the random state only if this is set.


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return len(targets)


def current_device() -> int:
    return 0


def device(index: Any) -> contextlib.AbstractContextManager[None]:
    """Do nothing. The devices share their random state, and each op runs on its operands' device."""
    return contextlib.nullcontext()


def synchronize(device: torch.device | str | int | None = None) -> None:
    """Run the recorded ops of one device's connection or of all open ones, and raise the first error among them."""
    if device is None:
        streams = {target.stream for target in targets if target.stream.is_usable}
    else:
        streams = {target_of(torch.device(device)).stream}
    for stream in streams:
        stream.run()


def empty_cache() -> None:
    """Do nothing. The service frees a tensor's memory with the next request after its last reference is gone."""


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.default_generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    torch.default_generator.set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
