"""A worker or the scheduler may go at any time. A program has no effect until it ends, so it is simply run again."""

import time
from collections.abc import Callable
from typing import TypeVar

from tensord.spec.errors import RefLostError, TensordError, WorkerLostError
from tensord_service.dispatch.tracebacks import clear_tracebacks

T = TypeVar("T")

TRIES = 4
_NOTICE_SECONDS = 0.5  # for the news of a death to come by way of the scheduler


class Lost(BaseException):
    """Not an `Exception`, so that nothing on the way up mistakes it for an op's failure."""


def outlasting(work: Callable[[], T]) -> T:
    for _ in range(TRIES):
        try:
            return work()
        except Lost as loss:
            clear_tracebacks(loss)  # and so of its tasks
        time.sleep(_NOTICE_SECONDS)
    raise WorkerLostError(
        f"this program was started {TRIES} times, and lost a worker each time; it may be what makes them fail"
    )


def lost_ref(name: str) -> TensordError:
    detail = "this tensor was lost with the worker or the scheduler that held it; compute it again"
    return RefLostError(f"{detail}, or store what must outlast them").with_fields(input=name)
