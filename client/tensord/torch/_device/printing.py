"""Print a tensor of the device as PyTorch would, from one download of the elements that are shown."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import _tensor_str

from tensord.torch._device.storage import device_storage


class _Excerpt(torch.Tensor):  # type: ignore[misc]
    """The edges of a large tensor. It claims to be large too, so that PyTorch summarizes it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def numel(self) -> int:
        return sys.maxsize


def register() -> None:
    _tensor_str._tensor_str = functools.partial(_format_elements, _tensor_str._tensor_str)


def _format_elements(format_local: Callable[[torch.Tensor, int], str], x: torch.Tensor, indent: int) -> str:
    if (storage := device_storage(x)) is None:
        return format_local(x, indent)

    # A debugger must be able to show any tensor. An error that is new is still raised, as by any other read.
    session = storage.target.stream.session
    if storage._value is not None and (error := storage._value.error) is not None:
        return f"<failed: {error.detail.splitlines()[0]}>"
    if session.is_closed or session.is_forked:
        return "<its connection is closed>" if session.is_closed else "<it belongs to the parent process>"

    if x.numel() <= _tensor_str.PRINT_OPTS.threshold:
        return format_local(x.cpu(), indent)
    edge = _tensor_str.PRINT_OPTS.edgeitems
    for dim, size in enumerate(x.shape):
        if size > 2 * edge + 1:  # One element stands for all that are left out.
            x = torch.cat([x.narrow(dim, 0, edge + 1), x.narrow(dim, size - edge, edge)], dim)
    return format_local(x.cpu().as_subclass(_Excerpt), indent)
