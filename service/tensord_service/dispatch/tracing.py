"""Collect facts about an op while it runs, such as its dispatch keys, its kernel and its casts.

The `trace` mode and `/v1/explain` collect them, and the dispatcher and the kernels supply them with `annotate`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tensord.spec.ops.definition import Op

_collectors: ContextVar[tuple[tuple[Op, dict[str, Any], object], ...]] = ContextVar("collectors", default=())
step = ContextVar("the position of the step that runs", default=0)
dask_worker = ContextVar("the name of the worker that runs the program", default="")
# For each lazy device, the ops that could fail and that it has not computed yet. This is None outside a program.
unchecked_ops: ContextVar[dict[str, list[Any]] | None] = ContextVar("unchecked ops", default=None)


@contextmanager
def collecting(op: Op, collector: object = None) -> Iterator[dict[str, Any]]:
    """Yield a dict that collects the facts about `op`, and none about the ops that it decomposes into."""
    facts: dict[str, Any] = {}
    token = _collectors.set((*_collectors.get(), (op, facts, collector)))
    try:
        yield facts
    finally:
        _collectors.reset(token)


@contextmanager
def suspended() -> Iterator[None]:
    """Collect nothing in this block."""
    token = _collectors.set(())
    try:
        yield
    finally:
        _collectors.reset(token)


def is_active() -> bool:
    """Return whether anything is collecting facts, so that a kernel need not work them out otherwise."""
    return bool(_collectors.get())


def collectors() -> dict[object, dict[str, Any]]:
    """Return each collector's facts about the running op. A lazy device adds to them when it computes that op."""
    return {collector: facts for _, facts, collector in _collectors.get()}


def annotate(op: Op, **new_facts: Any) -> None:
    """Record facts about an op. A fact's first value stays, so a redispatch does not hide the call's original keys."""
    for traced_op, facts, _ in _collectors.get():
        if traced_op is op:
            for name, fact in new_facts.items():
                facts.setdefault(name, fact)
