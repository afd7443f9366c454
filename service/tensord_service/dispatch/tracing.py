"""What the dispatcher and the kernels tell a mode that watches an op: the keys, the kernel, its path and its casts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tensord.spec.ops.definition import Op

_watchers: ContextVar[tuple[tuple[Op, dict[str, Any], object], ...]] = ContextVar("watchers", default=())
step = ContextVar("the position of the step that runs", default=0)
dask_worker = ContextVar("the name of the worker that runs the program", default="")
# By the name of each lazy device, its ops that can fail and have not run. None outside a program.
unchecked_ops: ContextVar[dict[str, list[Any]] | None] = ContextVar("unsettled", default=None)


@contextmanager
def collecting(op: Op, watcher: object = None) -> Iterator[dict[str, Any]]:
    """Collect the notes on `op`, and none on the ops that it is made of."""
    collected: dict[str, Any] = {}
    token = _watchers.set((*_watchers.get(), (op, collected, watcher)))
    try:
        yield collected
    finally:
        _watchers.reset(token)


@contextmanager
def suspended() -> Iterator[None]:
    token = _watchers.set(())
    try:
        yield
    finally:
        _watchers.reset(token)


def is_active() -> bool:
    return bool(_watchers.get())


def collectors() -> dict[object, dict[str, Any]]:
    """Each watcher's notes on the op that runs. A lazy device adds to them when it comes to compute that op."""
    return {watcher: collected for _, collected, watcher in _watchers.get()}


def annotate(op: Op, **facts: Any) -> None:
    """The first note under a name stays, so a redispatch does not hide the keys with which the call began."""
    for watched, collected, _ in _watchers.get():
        if watched is op:
            for name, fact in facts.items():
                collected.setdefault(name, fact)
