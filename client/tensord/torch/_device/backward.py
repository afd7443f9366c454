"""Make PyTorch's autograd engine safe for a device that is written in Python."""

from collections.abc import Sequence
from typing import Any

import torch

from tensord.torch._device import guard
from tensord.torch._device.storage import DeviceStorage
from tensord.torch._device.streams import live_errors


class Engine(torch._C._ImperativeEngine):  # type: ignore[misc]
    """Runs each backward pass on the thread that calls it.

    The engine starts one thread for each device that it knows of at its first use, and it cannot count ours.
    """

    def run_backward(self, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if live_errors and kwargs.get("accumulate_grad"):
            _drop_failed_gradients(tensors)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(tensors, *args, **kwargs)
        except Exception:
            if (error := guard.take_error()) is None:
                raise
        raise error


def _drop_failed_gradients(roots: Sequence[Any]) -> None:
    """Remove the gradients that a failed batch has left on a graph's leaves. Nothing could be added to them."""
    unvisited = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    visited = set()
    while unvisited:
        if (node := unvisited.pop()) is None or node in visited:
            continue
        visited.add(node)
        unvisited += [following for following, _ in node.next_functions]
        if isinstance(node, torch._C._functions.AccumulateGrad) and (gradient := node.variable.grad) is not None:
            storage = gradient.untyped_storage() if torch._C._has_storage(gradient) else None
            if type(storage) is DeviceStorage and storage._value is not None and storage._value.error is not None:
                node.variable.grad = None
