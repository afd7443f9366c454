"""Errors that are stored on a failed value, and raised as a new copy each time that the value is read."""

import weakref
from typing import NoReturn

from tensord.spec.errors import TensordError

_raised: weakref.WeakSet[TensordError] = weakref.WeakSet()
# For the error of a failed step, which every value that depends on it shares: the number of that step.
step_numbers: weakref.WeakKeyDictionary[TensordError, int] = weakref.WeakKeyDictionary()
# For the same errors: the id of the thread that recorded the step.
step_threads: weakref.WeakKeyDictionary[TensordError, int] = weakref.WeakKeyDictionary()


def copy_error(error: TensordError, detail: str | None = None) -> TensordError:
    """Copy an error without its traceback, which would keep its frames and their tensors alive."""
    copy = type(error)(detail or error.detail)
    copy.code, copy.status = error.code, error.status
    return copy.with_fields(limit=error.limit, needed=error.needed, allowed=error.allowed)


def raise_copy(error: TensordError) -> NoReturn:
    """Raise a copy of a stored error, and remember that the caller has seen it."""
    _raised.add(error)
    raise copy_error(error)


def was_raised(error: TensordError) -> bool:
    return error in _raised
