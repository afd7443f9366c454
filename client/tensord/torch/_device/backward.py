"""Make PyTorch's autograd engine safe for a device that is written in Python."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from tensord._lazy import scopes
from tensord._lazy.tensor import RemoteTensor
from tensord.spec.ops.checks import check
from tensord.spec.ops.elementwise import logical_or
from tensord.torch._device import guard, storage
from tensord.torch._device.storage import device_storage
from tensord.torch._device.streams import live_errors


class Engine(torch._C._ImperativeEngine):  # type: ignore[misc]
    """Runs each backward pass on the thread that calls it.

    The engine starts one thread for each device that it knows of at its first use, and it cannot count ours.
    """

    def run_backward(self, tensors: Sequence[Any], gradients: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if live_errors and kwargs.get("accumulate_grad"):
            _drop_failed_gradients(tensors)
        gradients = tuple(map(_failing_with, tensors, gradients))
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(tensors, gradients, *args, **kwargs)
        except Exception:
            if (error := guard.take_error()) is None:
                raise
        raise error


def _failing_with(root: Any, gradient: Any) -> Any:
    """Return the gradient that starts a backward pass, made to depend on the pass's root and on the pending checks.

    Eager PyTorch has no backward pass after a failed forward pass. A derivative often does not read its op's result,
    so without this it would give a wrong gradient for the optimizer to apply.
    """
    root_storage, gradient_storage = device_storage(root), device_storage(gradient)
    if root_storage is None or gradient_storage is None or gradient.requires_grad:
        return gradient
    target, thread = gradient_storage.target, threading.get_ident()
    checks = [value for value in target.stream.checks if value.node is None or value.node.thread == thread]
    sources = [x for x in (root_storage._value, *checks) if x is not None and x.size and x.device is target.device]
    if not (sources := [x for x in sources if x.node is not None or x.error is not None]):
        return gradient

    with scopes.suspended(), target.stream.session.tracing():
        result = storage.to_remote(gradient)
        for source in sources:
            first = RemoteTensor(source, is_array=True)[(0,) * source.ndim + (...,)]
            result = check(result, logical_or(first, True), "")
        return storage.from_remote(result, target, gradient.stride())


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
            held = device_storage(gradient)
            if held is not None and held._value is not None and held._value.error is not None:
                node.variable.grad = None
