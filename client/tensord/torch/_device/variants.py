"""Find the functional op behind an in-place or `out=` op, so that the ATen table needs only functional ops."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tensord.torch._aten import TABLE, decompositions

_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


class Variant(NamedTuple):
    """An op that writes the results of `functional` to the arguments named in `outs`, or else to its first."""

    functional: Any
    outs: tuple[str, ...]


def is_in_table(op: Any) -> bool:
    return op in TABLE or op in decompositions()


def overloads(name: str) -> Iterator[Any]:
    """Yield the overloads of an ATen op that the dispatcher knows. TorchScript has others of the same name."""
    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ():
        if torch._C._dispatch_has_kernel((op := getattr(packet, overload)).name()):
            yield op


def related_names(name: str) -> tuple[str, ...]:
    """Return the names under which the variants of a functional op may be."""
    if name.startswith("__"):
        return name, f"__i{name[2:]}"
    return name, f"{name.removesuffix('_functional')}_"


@functools.cache
def variant_of(op: Any) -> Variant | None:
    """Return how to compute a mutating op from a functional one in the table, if there is one."""
    arguments, name = op._schema.arguments, op._opname
    written = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    outs = tuple([argument.name for argument in written if argument.is_out])
    if outs and len(outs) == len(written):
        names = [name]
    elif len(written) == 1 and written[0].name == arguments[0].name and name.endswith("_"):
        names = [f"__{name[3:]}"] if name.startswith("__i") else [name[:-1], f"{name}functional"]
    else:
        return None

    inputs = _parameters(op, outs)
    for candidate in [candidate for name in names for candidate in overloads(name)]:
        # The out= variant of a factory takes its dtype and device from `out`.
        matches = inputs in (_parameters(candidate, ()), _parameters(candidate, _TENSOR_OPTIONS if outs else ()))
        if matches and not candidate._schema.is_mutable and is_in_table(candidate):
            return Variant(candidate, outs)
    return None


def _parameters(op: Any, without: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return the type of each parameter, and also its name if it is passed by keyword."""
    arguments = [argument for argument in op._schema.arguments if argument.name not in without]
    return [(argument.name if argument.kwarg_only else "", str(argument.type)) for argument in arguments]
