"""An op's dispatch table. For each runtime key, it has the kernel to run and where that kernel came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch.keys import AUTOGRAD_KEYS, BACKEND_KEYS, DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor


class Kernel(NamedTuple):
    """A named kernel. `run` receives the remaining keys, of which its own is the highest, so that it can redispatch."""

    name: str
    run: Callable[[Op, DispatchKeySet, Arguments], Sequence[Tensor]]


def _unreachable(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    raise AssertionError("dispatch skips a key whose kernel is FALLTHROUGH, so this is never called")


def _decompose(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return op.decompose(arguments)


FALLTHROUGH = Kernel("fall-through", _unreachable)
_DECOMPOSE = Kernel("its definition", _decompose)


class Entry(NamedTuple):
    """A table's kernel for one key. `source` says how it was registered, as the `trace` mode reports it."""

    source: str
    kernel: Kernel

    def __str__(self) -> str:
        return f"{self.source}: {self.kernel.name}"


@dataclass
class Registrations:
    """The kernels registered for one op."""

    direct: dict[DispatchKey, Kernel] = field(default_factory=dict)  # may include the `Autograd` alias
    default: Kernel | None = None
    excluded_from_default: set[DispatchKey] = field(default_factory=set)


class Table(NamedTuple):
    """An op's entry for each key that has a kernel, and the keys that dispatch skips."""

    entries: Mapping[DispatchKey, Entry]
    fallthrough: DispatchKeySet


def compute_table(op: Op, registrations: Registrations, fallbacks: Mapping[DispatchKey, Kernel]) -> Table:
    """Build an op's table. Each key takes the first of its candidate kernels that exists."""
    composite = _DECOMPOSE if op.is_composite else None
    entries = {}
    for key in (*BACKEND_KEYS, *AUTOGRAD_KEYS):
        if key in BACKEND_KEYS:
            candidates = [
                ("direct", registrations.direct.get(key)),
                ("default", None if key in registrations.excluded_from_default else registrations.default),
                ("composite", composite),
                ("fallback", fallbacks.get(key)),
            ]
        else:
            candidates = [
                ("direct", registrations.direct.get(key)),
                ("composite", composite),
                ("Autograd alias", registrations.direct.get(DispatchKey.Autograd)),
                ("fallback", fallbacks.get(key)),
                ("Autograd alias", fallbacks.get(DispatchKey.Autograd)),
            ]
        if available := [Entry(source, kernel) for source, kernel in candidates if kernel is not None]:
            entries[key] = available[0]
    return Table(entries, DispatchKeySet(*[key for key, entry in entries.items() if entry.kernel is FALLTHROUGH]))
