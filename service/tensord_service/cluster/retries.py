"""Run a program again when a worker or the scheduler is lost. That is safe, because it has no effect until it ends."""

import time
from collections.abc import Callable
from typing import TypeVar

from tensord.spec.errors import RefLostError, TensordError, WorkerLostError
from tensord_service.dispatch.tracebacks import clear_tracebacks

T = TypeVar("T")

ATTEMPTS = 4
_NOTICE_SECONDS = 0.5  # lets the scheduler notice that a worker has died


class NodeLost(BaseException):
    """A worker or the scheduler was lost. It is not an `Exception`, so that no handler takes it for an op's error."""


def retry_on_node_loss(work: Callable[[], T]) -> T:
    """Call `work` until it finishes without losing a node, or the attempts are used up."""
    for _ in range(ATTEMPTS):
        try:
            return work()
        except NodeLost as loss:
            clear_tracebacks(loss)  # the traceback's frames hold the failed attempt's tasks
        time.sleep(_NOTICE_SECONDS)
    raise WorkerLostError(
        f"this program was started {ATTEMPTS} times, and lost a worker each time; it may be what makes them fail"
    )


def lost_ref_error(name: str) -> TensordError:
    detail = "this tensor was lost with the worker or the scheduler that held it; compute it again"
    return RefLostError(f"{detail}, or store what must outlast them").with_fields(input=name)
