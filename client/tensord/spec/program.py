"""A program: inputs, steps, and the results wanted. Every request becomes one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensord.spec.dtypes import Array
from tensord.spec.ops.definition import Op

MAX_STEPS = 1 << 17


class Ref(NamedTuple):
    """A tensor that the service holds."""

    name: str


@dataclass(slots=True)
class Step:
    """One op. In `args`, a tensor is the name of an input or of an earlier result."""

    op: Op
    args: Mapping[str, Any]
    out: Sequence[str] | None  # None for the op's own names


@dataclass(slots=True)
class Program:
    inputs: Mapping[str, Array | Ref]
    steps: Sequence[Step]
    fetch: Sequence[str] | None  # None for the last step's results
    device: str = "cpu"
    modes: Sequence[str] = ()  # from the bottom of the stack
    keep: Sequence[str] = ()
    release: Sequence[str] = ()
    placed: Mapping[str, str] = field(default_factory=dict)  # the inputs that have a device of their own
