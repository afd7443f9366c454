"""Errors that are both tensord's and PyTorch's, so that the handlers in code written for eager PyTorch catch them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from tensord.spec import errors
from tensord.spec.errors import TensordError

_COUNTERPARTS: dict[type[TensordError], type[Exception]] = {
    errors.LinAlgError: torch.linalg.LinAlgError,
    errors.OutOfMemoryError: torch.OutOfMemoryError,
    errors.QuotaError: torch.OutOfMemoryError,
}


@contextlib.contextmanager
def pytorch_errors() -> Iterator[None]:
    """Make an error of this block a `RuntimeError` too, of the subclass that PyTorch would raise.

    A dtype error stops being a `TypeError`, which an operator such as `@` would replace by its own, without the cause.
    """
    try:
        yield
    except TensordError as error:
        if isinstance(error, RuntimeError):
            raise
        kind = errors.InvalidArgumentError if type(error) is errors.DTypeError else type(error)
        raise _create(kind, vars(error)) from None


def _create(kind: Any, attributes: dict[str, object]) -> TensordError:
    error = _subclass(kind)(str(attributes["detail"]))
    vars(error).update(attributes)
    return error


@functools.cache
def _subclass(kind: Any) -> type[TensordError]:
    members = {"__module__": kind.__module__, "__reduce__": lambda error: (_create, (kind, vars(error)))}
    return type(kind.__name__, (kind, _COUNTERPARTS.get(kind, RuntimeError)), members)
