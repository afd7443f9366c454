"""End a request at each optimizer step of a loop that reads nothing, so that its requests repeat one plan."""

import weakref
from typing import Any

import torch

from tensord.torch._device.targets import DEVICE_TYPE

# For each optimizer, how often its stream had run at the end of its last step.
_request_counts: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


def flush_unread_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Run the pending ops, unless a read has run them since the optimizer's last step, and so probably will again."""
    if torch.compiler.is_compiling():
        return
    first = next((parameter for group in optimizer.param_groups for parameter in group["params"]), None)
    if first is None or first.device.type != DEVICE_TYPE:
        return
    stream = first.untyped_storage().target.stream
    is_unread = _request_counts.get(optimizer) == stream.request_count
    _request_counts[optimizer] = stream.request_count + is_unread
    if is_unread:
        stream.run()
