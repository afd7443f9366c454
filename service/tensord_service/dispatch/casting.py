"""Dynamic casting: decide whether a kernel's operands must be cast to the dtypes that it declares."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tensord.spec.dtypes import DType


class TypedKernel(Protocol):
    """A kernel's declared dtypes. `results` is empty for a kernel that returns nothing."""

    @property
    def arguments(self) -> Sequence[DType]: ...
    @property
    def results(self) -> Sequence[DType]: ...


class Operands(NamedTuple):
    inputs: Sequence[DType]
    outputs: Sequence[DType] = ()


def needs_dynamic_casting(kernel: TypedKernel, operands: Operands) -> bool:
    """Return whether any input or output has another dtype than the kernel declares for it."""
    has_wrong_outputs = kernel.results and len(operands.outputs) != len(kernel.results)
    if len(operands.inputs) != len(kernel.arguments) or has_wrong_outputs:
        raise ValueError(f"{operands} are not as many as the kernel's {kernel.arguments} and {kernel.results}")
    if tuple(operands.inputs) != tuple(kernel.arguments):
        return True
    return bool(kernel.results) and tuple(operands.outputs) != tuple(kernel.results)
