"""The device guard, which PyTorch asks for the device's type in places where an exception would abort the process.

pybind11 looks up the guard's method, runs any pending signal handler, and calls the method. Two things could raise:
the exception of an autograd hook may be pending, which makes any call fail, and Ctrl-C may arrive. So the lookup sets
the exception aside, and Ctrl-C is put off until after the call. Neither runs Python code, which could be interrupted.
"""

import _signal  # type: ignore[import-not-found]  # Its `getsignal` is quick enough to call for each op.
import _thread
import contextlib
import ctypes
import functools
import itertools
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

_Exception = ctypes.c_void_p * 3  # The type, value and traceback, as the C API has them.

_answers: list[Any] = []  # The device's type, from each lookup until its call.
_answer = functools.partial(_answers.pop)  # pybind11 would not call a built-in method.
_set_aside = threading.local()


class _MethodByPendingError(dict[tuple[None, None, bytes], Any]):
    def __missing__(self, key: tuple[None, None, bytes]) -> Any:
        try:  # After any call through `pythonapi`, ctypes raises the exception that is pending.
            ctypes.pythonapi["PyErr_Restore"](*map(ctypes.c_void_p, _Exception.from_buffer_copy(key[-1])))
        except BaseException as error:
            _set_aside.error = error
        return _answer


def _lookups() -> Iterator[Any]:
    """Return an iterator that takes the pending exception, adds an answer, and gives the method that returns that."""
    pending = _Exception()
    fetch = ctypes.pythonapi["PyErr_Fetch"]
    fetch.restype = None
    slots = [ctypes.byref(pending, slot * ctypes.sizeof(ctypes.c_void_p)) for slot in range(len(pending))]

    fetches = iter(functools.partial(fetch, *slots), NotImplemented)
    additions = map(_answers.append, itertools.repeat(torch._C._autograd.DeviceType.PrivateUse1))
    keys = zip(fetches, additions, map(bytes, itertools.repeat(pending)), strict=False)
    return map(_MethodByPendingError({(None, None, bytes(pending)): _answer}).__getitem__, keys)


class DeviceGuard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    type_ = property(functools.partial(next, _lookups()))


def take_error() -> BaseException | None:
    """Return the exception that the guard has set aside in this thread, if any."""
    error: BaseException | None = vars(_set_aside).pop("error", None)
    return error


def protect_from_interrupts() -> None:
    """Replace Python's own handler of Ctrl-C. Jupyter installs that again for each cell, so each op calls this."""
    if _signal.getsignal(_signal.SIGINT) is signal.default_int_handler:
        with contextlib.suppress(ValueError):  # Only the main thread can set a handler, or be interrupted.
            signal.signal(signal.SIGINT, _interrupt)


def _interrupt(number: int, frame: FrameType | None) -> None:
    if not _answers:
        raise KeyboardInterrupt
    _thread.start_new_thread(_thread.interrupt_main, ())  # From this thread, it would arrive within this handler.
