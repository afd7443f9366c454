"""The table from ATen ops to their lowerings, which the device, `torch.compile` and export share."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops.creation import full
from tensord.spec.promotion import check_scalar
from tensord.spec.symbolic.values import is_symbolic
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import dtype_of
from tensord.torch._aten.operand_dtypes import check_operands
from tensord.torch._aten.variables import Variable, apply, satisfies

F = TypeVar("F", bound=Callable[..., Any])


class Context(Protocol):
    """What a lowering needs from the device, the compiled graph or the exported program that it is part of."""

    def new_seed(self) -> Tensor:
        """Return a 0-d int64 tensor that has another value each time that the op runs."""

    def keep(self, x: Tensor) -> None:
        """Have `x` computed although no result depends on it, because its step may raise an error."""


class Output(NamedTuple):
    """Describes the call that is being lowered. `dtype` and `device` are those of its first result.

    `examples` are the results as PyTorch infers them, as tensors without data, and `arguments` are the positional
    arguments in the same form. If a result's shape depends on data, `examples` may be empty, and `dtype` is then that
    of the first tensor argument.
    """

    dtype: DType
    device: str
    op: Any
    examples: Sequence[Any]
    arguments: Sequence[Any]
    context: Context

    @property
    def widened(self) -> "Output":
        """The same output with the dtype that PyTorch computes in, which is float32 for half precision."""
        return self._replace(dtype=dtypes.compute_dtype(self.dtype))

    def cast(self, x: Any) -> Any:
        """Convert an operand to the result's dtype. As in PyTorch, a Python number is rounded or wraps around."""
        if isinstance(x, Tensor):
            return x.astype(self.dtype, copy=False)
        if is_symbolic(x):
            return full((), x, device=self.device).astype(self.dtype, copy=False)
        if type(x) is Variable and self.dtype.itemsize >= 4 and self.dtype in dtypes.FLOATS:
            return x  # The op that takes it rounds it in the same way.
        return apply(functools.partial(_cast_number, self.dtype), x)

    def number(self, value: Any) -> Any:
        """Convert a fill value or a bound. As in PyTorch, overflow is an error, but -1 wraps in an unsigned dtype."""
        if self.dtype.kind in "iu" and not (isinstance(value, Tensor) or is_symbolic(value)):
            value = apply(functools.partial(_checked_number, self.dtype), value)
        return self.cast(value)

    def finite_number(self, value: Any) -> Any:
        """Like `number`, for the ops that also refuse a finite number that a floating dtype would make infinite."""
        if self.dtype in dtypes.FLOATS and isinstance(value, int | float | Variable):
            largest = float(dtypes.finfo(self.dtype).max)
            if satisfies(lambda number: largest < abs(number) < math.inf, value):
                raise InvalidArgumentError(f"the value overflows {NAMES[self.dtype]}, whose largest is {largest}")
        return self.number(value)


def _cast_number(dtype: DType, number: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(dtypes.compute_dtype(dtype)).astype(dtype).item()


def _checked_number(dtype: DType, value: Any) -> Any:
    is_finite = math.isfinite(value)
    value = int(value) if is_finite else value
    check_scalar("the value", abs(value) if is_finite and dtype.kind == "u" else value, dtype)
    return value


class Lowering(NamedTuple):
    """An entry of the table. If it `takes_variables`, each float argument may be a `Variable`."""

    function: Callable[..., Any]
    takes_variables: bool


TABLE: dict[Any, Lowering] = {}


def lowers(names: str, *, variables: bool = False) -> Callable[[F], F]:
    """Register a lowering for these space-separated overloads. A bare `OP` means `aten.OP.default`.

    The function takes an `Output`, and then the arguments of the ATen op, under their names in its schema. It returns
    new tensors: the in-place and `out=` variants of the op follow from it.
    """

    def register(function: F) -> F:
        for name in names.split():
            TABLE[find_overload(name)] = Lowering(function, variables)
        return function

    return register


def find_overload(name: str) -> Any:
    library, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, library or "aten"), packet), overload or "default")


def lower(out: Output, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Record an op's steps. PyTorch's promotion differs from ours, so each result is cast to its example's dtype."""
    check_operands(out.op, out.arguments)
    result = TABLE[out.op].function(out, *args, **kwargs)
    if not out.examples:
        return result
    if not isinstance(result, tuple | list):
        return out.cast(result) if isinstance(result, Tensor) else result
    return [
        x if x is None or example is None else x.astype(dtype_of(example.dtype), copy=False)
        for x, example in zip(result, out.examples, strict=False)
    ]


def result_dtype(examples: Sequence[Any]) -> DType:
    """Return the dtype of the first tensor among these."""
    return dtype_of(next((x.dtype for x in examples if isinstance(x, torch.Tensor)), torch.int64))
