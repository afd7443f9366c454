"""Release the tensors that a failed program's stack frames refer to, without waiting for the garbage collector."""


def clear_tracebacks(error: BaseException) -> None:
    """Drop the tracebacks of an error and of all the errors that led to it.

    A future keeps its task's error, whose traceback leads back to the future. Reference counting cannot free that
    cycle.
    """
    pending: list[BaseException | None] = [error]
    while pending:
        if (link := pending.pop()) is not None:
            pending += link.__cause__, link.__context__
            link.__traceback__ = link.__cause__ = link.__context__ = None
