"""Make PyTorch's autograd engine safe for a device that is written in Python."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensord.torch._device.storage import DeviceStorage
from tensord.torch._device.streams import live_errors

_PRIVATE_USE = torch._C._autograd.DeviceType.PrivateUse1
_Exception = ctypes.c_void_p * 3  # The type, value and traceback, as the C API has them.
_thread = threading.local()


class _TypeByPendingError(dict[tuple[Any, bytes], Any]):
    """Gives the device's type. If an exception was pending, it keeps that for `Engine` to raise."""

    def __missing__(self, key: tuple[Any, bytes]) -> Any:
        try:  # After any call through `pythonapi`, ctypes raises the exception that is pending.
            ctypes.pythonapi["PyErr_Restore"](*map(ctypes.c_void_p, _Exception.from_buffer_copy(key[1])))
        except BaseException as error:
            _thread.error = error
        return _PRIVATE_USE


def _type_getter() -> Callable[[], Any]:
    """Return a function that gives the device's type, and that cannot fail.

    PyTorch calls it where an exception would abort the process. Python code can be interrupted by Ctrl-C, so it is
    composed of functions that are written in C. PyTorch also calls it while the exception of a hook is pending, which
    would make any call fail, so it first takes that exception away.
    """
    pending = _Exception()
    fetch = ctypes.pythonapi["PyErr_Fetch"]
    fetch.restype = None
    slots = [ctypes.byref(pending, slot * ctypes.sizeof(ctypes.c_void_p)) for slot in range(len(pending))]
    fetches = iter(functools.partial(fetch, *slots), NotImplemented)
    errors = zip(fetches, map(bytes, itertools.repeat(pending)), strict=False)
    return map(_TypeByPendingError({(None, bytes(pending)): _PRIVATE_USE}).__getitem__, errors).__next__


class DeviceGuard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    """The guard that PyTorch asks for the device's type."""

    type_ = _type_getter()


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
            if "error" not in vars(_thread):
                raise
        raise vars(_thread).pop("error")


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
