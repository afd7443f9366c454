"""Tiny work runs inline, on the event loop, since a hop to a thread would cost more than the work.

Whatever is about to take long calls `leave_event_loop` first. A program has no effect until it ends, so the runtime
simply starts it again on a worker.
"""

from contextvars import ContextVar

INLINE_ELEMENTS = 1 << 13

running_inline = ContextVar("running inline", default=False)


class NeedsWorker(BaseException):
    """Not an `Exception`, so that nothing on the way up mistakes it for a failure."""


def leave_event_loop() -> None:
    if running_inline.get():
        raise NeedsWorker
