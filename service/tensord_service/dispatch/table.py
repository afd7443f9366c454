"""An op's dispatch table: for each runtime key, the kernel that serves it and where that came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch.keys import AUTOGRAD_KEYS, BACKEND_KEYS, DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor


class Kernel(NamedTuple):
    """`run` gets the keys that are left, its own the highest, so that it can redispatch below itself."""

    name: str
    run: Callable[[Op, DispatchKeySet, Arguments], Sequence[Tensor]]


def _never(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    raise AssertionError("the table masks a fall-through's key")


def _decompose(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return op.decompose(arguments)


FALLTHROUGH = Kernel("fall-through", _never)
_DECOMPOSE = Kernel("its definition", _decompose)


class Entry(NamedTuple):
    source: str
    kernel: Kernel

    def __str__(self) -> str:
        return f"{self.source}: {self.kernel.name}"


@dataclass
class Registrations:
    """The kernels registered for one op."""

    direct: dict[DispatchKey, Kernel] = field(default_factory=dict)  # the alias may be a key here
    default: Kernel | None = None
    withheld: set[DispatchKey] = field(default_factory=set)  # where the default does not serve


class Table(NamedTuple):
    entries: Mapping[DispatchKey, Entry]
    fallthrough: DispatchKeySet


def compute_table(op: Op, own: Registrations, fallbacks: Mapping[DispatchKey, Kernel]) -> Table:
    composite = _DECOMPOSE if op.is_composite else None
    entries = {}
    for key in (*BACKEND_KEYS, *AUTOGRAD_KEYS):
        if key in BACKEND_KEYS:
            candidates = [
                ("direct", own.direct.get(key)),
                ("default", None if key in own.withheld else own.default),
                ("composite", composite),
                ("fallback", fallbacks.get(key)),
            ]
        else:
            candidates = [
                ("direct", own.direct.get(key)),
                ("composite", composite),
                ("Autograd alias", own.direct.get(DispatchKey.Autograd)),
                ("fallback", fallbacks.get(key)),
                ("Autograd alias", fallbacks.get(DispatchKey.Autograd)),
            ]
        if found := [Entry(source, kernel) for source, kernel in candidates if kernel is not None]:
            entries[key] = found[0]
    return Table(entries, DispatchKeySet(*[key for key, entry in entries.items() if entry.kernel is FALLTHROUGH]))
