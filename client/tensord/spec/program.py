"""A program: inputs, steps, and the results wanted. Every request becomes one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensord.spec.dtypes import Array
from tensord.spec.ops.definition import Op


@dataclass(slots=True)
class Step:
    """One op. In `args`, a tensor argument is the name of an input or of an earlier result."""

    op: Op
    args: Mapping[str, Any]
    out: Sequence[str]


@dataclass(slots=True)
class Program:
    inputs: Mapping[str, Array]
    steps: Sequence[Step]
    fetch: Sequence[str]
    device: str = "cpu"
    modes: Sequence[str] = ()  # from the bottom of the stack
