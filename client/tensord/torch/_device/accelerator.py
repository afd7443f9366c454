"""What PyTorch expects of its current accelerator, and offers no Python hook for: pinned memory and synchronization."""

from typing import Any

import torch

from tensord.torch._device import module

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_GPU = torch.device("cuda")


def register(library: torch.library.Library) -> None:
    library.impl(aten._pin_memory.default, _pin_memory, "CPU")
    library.impl(aten.is_pinned.default, _is_pinned, "CPU")

    # `torch.accelerator` calls these. Its current index is always 0, so that stands for all the devices.
    torch._C._accelerator_synchronizeDevice = lambda index: module.synchronize(index or None)
    # The device has no allocator, so it has no cache and no statistics either.
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch._C._accelerator_resetPeakStats = torch._C._accelerator_resetAccumulatedStats = lambda index: None


def _pin_memory(x: torch.Tensor, device: Any = None) -> torch.Tensor:
    """Pin a tensor if this machine has a GPU. An upload gains nothing from that, so otherwise only mark a copy."""
    if torch.cuda.is_available():
        return aten._pin_memory.default._op_dk(_COMPOSITE, x, _GPU)
    copy = x.clone()
    copy.untyped_storage().counts_as_pinned = True
    return copy


def _is_pinned(x: torch.Tensor, device: Any = None) -> bool:
    if torch.cuda.is_initialized() and aten.is_pinned.default._op_dk(_COMPOSITE, x, _GPU):
        return True
    return hasattr(x.untyped_storage(), "counts_as_pinned")
