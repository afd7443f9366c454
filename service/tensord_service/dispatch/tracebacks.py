"""The frames of a failed program hold its tensors, and would until the garbage collector came by."""


def clear_tracebacks(error: BaseException) -> None:
    """Of the frames of an error, and of those that led to it. A future keeps its task's error, and so makes a cycle."""
    unseen: list[BaseException | None] = [error]
    while unseen:
        if (own := unseen.pop()) is not None:
            unseen += own.__cause__, own.__context__
            own.__traceback__ = own.__cause__ = own.__context__ = None
