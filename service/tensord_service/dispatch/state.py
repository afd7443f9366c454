"""The mode stack and the rest of a request's dispatch state.

PyTorch keeps this in thread-locals. Requests share threads and hop between them, so here it is one immutable value
in a context variable. That value is also the snapshot that follows work to another thread.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple, Protocol

from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch import tracing
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet, runtime_key_set


class Mode(Protocol):
    """An object that intercepts every op, like PyTorch's `TorchDispatchMode`."""

    def handle(self, op: Op, arguments: Arguments) -> Sequence[Any]:
        """Run the op and return its results. The mode is off the stack meanwhile, so `op.bind` passes the op on."""


class Disabled(Enum):
    """What is turned off: nothing, tensor subclasses, or both subclasses and modes."""

    ENABLED = "enabled"
    SUBCLASSES = "subclasses"
    ALL = "all"


class Snapshot(NamedTuple):
    """The whole dispatch state. Every call gains the `included` keys, and loses the `excluded` ones."""

    modes: tuple[Mode, ...] = ()  # bottom first
    disabled: Disabled = Disabled.ENABLED
    included: DispatchKeySet = DispatchKeySet()
    excluded: DispatchKeySet = DispatchKeySet()

    @property
    def modes_are_on(self) -> bool:
        return bool(self.modes) and self.disabled is not Disabled.ALL


CLEAN = Snapshot()
_current = ContextVar("dispatch state", default=CLEAN)


def snapshot() -> Snapshot:
    return _current.get()


def restore(state: Snapshot) -> None:
    _current.set(state)


@contextmanager
def using(state: Snapshot) -> Iterator[None]:
    """Set the state for a block, and restore the previous state however the block ends."""
    token = _current.set(state)
    try:
        yield
    finally:
        _current.reset(token)


def push_mode(mode: Mode) -> None:
    state = snapshot()
    restore(state._replace(modes=(*state.modes, mode)))


def pop_mode() -> Mode:
    state = snapshot()
    if not state.modes:
        raise IndexError("cannot pop a mode: the stack is empty")
    restore(state._replace(modes=state.modes[:-1]))
    return state.modes[-1]


def mode_at(index: int) -> Mode:
    """Return the mode at `index`, counted from the bottom."""
    modes = snapshot().modes
    if not 0 <= index < len(modes):
        raise IndexError(f"index {index} is out of range for a stack of {len(modes)} modes")
    return modes[index]


def mode_count() -> int:
    return len(snapshot().modes)


def disabled() -> Disabled:
    return snapshot().disabled


def set_disabled(value: Disabled) -> None:
    restore(snapshot()._replace(disabled=value))


def modes_are_on() -> bool:
    return snapshot().modes_are_on


def all_is_disabled() -> bool:
    return disabled() is Disabled.ALL


@contextmanager
def isolated() -> Iterator[None]:
    """Hide the ops in this block from modes, autograd and tracing. A mode uses this for its own computations."""
    with using(Snapshot(disabled=disabled(), excluded=runtime_key_set(DispatchKey.Autograd))), tracing.suspended():
        yield


@contextmanager
def including(key: DispatchKey) -> Iterator[None]:
    """Dispatch as if every tensor had this key, or all the keys of this alias."""
    state = snapshot()
    with using(state._replace(included=state.included | runtime_key_set(key))):
        yield


@contextmanager
def excluding(key: DispatchKey) -> Iterator[None]:
    """Dispatch as if no tensor had this key, or any key of this alias. Excluding wins over including."""
    state = snapshot()
    with using(state._replace(excluded=state.excluded | runtime_key_set(key))):
        yield
