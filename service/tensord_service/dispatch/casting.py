"""Dynamic casting: whether a kernel can take its operands as they are."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tensord.spec.dtypes import DType


class TypedKernel(Protocol):
    """A kernel's declared dtypes. `results` is empty for a kernel that gives nothing."""

    @property
    def arguments(self) -> Sequence[DType]: ...
    @property
    def results(self) -> Sequence[DType]: ...


class Operands(NamedTuple):
    inputs: Sequence[DType]
    outputs: Sequence[DType] = ()


def needs_dynamic_casting(kernel: TypedKernel, operands: Operands) -> bool:
    if len(operands.inputs) != len(kernel.arguments) or (
        kernel.results and len(operands.outputs) != len(kernel.results)
    ):
        raise ValueError(f"{operands} are not as many as the kernel's {kernel.arguments} and {kernel.results}")
    if tuple(operands.inputs) != tuple(kernel.arguments):
        return True
    return bool(kernel.results) and tuple(operands.outputs) != tuple(kernel.results)
