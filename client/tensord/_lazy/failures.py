"""A failure is kept with what it failed, and raised afresh each time that is read."""

import weakref
from typing import NoReturn

from tensord.spec.errors import TensordError

_raised: weakref.WeakSet[TensordError] = weakref.WeakSet()


def copy_error(error: TensordError, detail: str | None = None) -> TensordError:
    """A fresh error to keep or to raise. One that has been raised holds its frames, and so their tensors."""
    fresh = type(error)(detail or error.detail)
    fresh.code, fresh.status = error.code, error.status
    return fresh.with_fields(limit=error.limit, needed=error.needed, allowed=error.allowed)


def raise_again(error: TensordError) -> NoReturn:
    _raised.add(error)
    raise copy_error(error)


def was_raised(error: TensordError) -> bool:
    return error in _raised
