"""Make PyTorch's autograd engine safe for a device that is written in Python."""

import ctypes
import threading
from typing import Any

import torch

_PRIVATE_USE = torch._C._autograd.DeviceType.PrivateUse1
# After any call through `pythonapi`, ctypes raises the exception that is pending in this thread.
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred
_thread = threading.local()


class DeviceGuard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    """The guard that PyTorch asks for the device's type.

    The engine also asks from a destructor, while an exception from a hook is pending. A call of Python code would fail
    then, and that would abort the process. So the exception is set aside here, and `Engine` raises it again.
    """

    def type_(self) -> Any:
        try:
            _raise_pending_error()
        except BaseException as error:
            _thread.error = error
        return _PRIVATE_USE


class Engine(torch._C._ImperativeEngine):  # type: ignore[misc]
    """Runs each backward pass on the thread that calls it.

    The engine starts one thread for each device that it knows of at its first use, and it cannot count ours.
    """

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(*args, **kwargs)
        except Exception:
            if "error" not in vars(_thread):
                raise
        raise vars(_thread).pop("error")
