"""The table from ATen ops to their lowerings, and the evaluation of a graph's nodes through it."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.fx import Graph, Node

from tensord._lazy.failures import copy_error
from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import MissingKernelError, TensordError
from tensord.spec.promotion import check_scalar
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import dtype_of

F = TypeVar("F", bound=Callable[..., Any])

_TABLE: dict[Any, Callable[..., Any]] = {}
# The lowerings of these ops do not compute their second result, the indices.
_WITHOUT_INDICES = [
    getattr(torch.ops.aten, name.format(dims)).default
    for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d")
    for dims in (2, 3)
]


class Check(NamedTuple):
    """A small tensor that comes back with the results, and a function that raises an error if its value is wrong."""

    value: Tensor
    verify: Callable[[Array], None]


class Output(NamedTuple):
    """A lowering's context: its node, the dtype and device of that node's first result, and the program's checks."""

    dtype: DType
    device: str
    node: Node
    checks: list[Check]

    @property
    def widened(self) -> "Output":
        """The same output with the dtype that PyTorch computes in, which is float32 for half precision."""
        return self._replace(dtype=dtypes.compute_dtype(self.dtype))

    def cast(self, x: Any) -> Any:
        """Convert an operand to the result's dtype. As in PyTorch, a Python number is rounded or wraps around."""
        if isinstance(x, Tensor):
            return x.astype(self.dtype, copy=False)
        with np.errstate(all="ignore"):
            return np.asarray(x).astype(dtypes.compute_dtype(self.dtype)).astype(self.dtype).item()

    def number(self, value: Any) -> Any:
        """Convert a fill value or a bound. As in PyTorch, overflow is an error, but -1 wraps in an unsigned dtype."""
        if self.dtype.kind in "iu" and math.isfinite(value):
            value = int(value)
            check_scalar("the value", abs(value) if self.dtype.kind == "u" else value, self.dtype)
        elif self.dtype.kind in "iu":
            check_scalar("the value", value, self.dtype)
        return self.cast(value)

    def check(self, value: Tensor, find_error: Callable[[Any], TensordError | None]) -> None:
        """Fail the call if `find_error` gives an error for the number in `value`, a tensor of one element."""
        node = self.node

        def verify(array: Array) -> None:
            if (error := find_error(array.item())) is not None:
                raise copy_error(error, f"{error.detail}\n  in {origin(node)}")

        self.checks.append(Check(value, verify))


def lowers(names: str) -> Callable[[F], F]:
    """Register a lowering for these space-separated overloads. A bare `OP` means `aten.OP.default`.

    The function takes an `Output`, and then the arguments of the ATen op.
    """

    def register(function: F) -> F:
        for name in names.split():
            library, _, name = name.rpartition("::")
            packet, _, overload = name.partition(".")
            _TABLE[getattr(getattr(getattr(torch.ops, library or "aten"), packet), overload or "default")] = function
        return function

    return register


def _example(node: Node) -> Any:
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) and value else value


def _is_plain_python(node: Node) -> bool:
    """Return whether a node is arithmetic on sizes, or selects one of several results."""
    is_number = isinstance(_example(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
    return node.target is operator.getitem or (is_number and not isinstance(node.target, torch._ops.OperatorBase))


def origin(node: Node) -> str:
    """Describe a node by its op and the innermost line of the model that led to it."""
    frames = re.findall(r'File ".*', node.meta.get("stack_trace") or "")
    user_frames = [frame for frame in frames if not frame.startswith(f'File "{torch.__path__[0]}')] or frames
    return f"{node.target}, from {user_frames[-1]}" if user_frames else str(node.target)


def check_graph(graph: Graph) -> None:
    """Refuse a graph with unsupported ops or dtypes. The error lists all such ops at once."""
    unsupported: dict[Any, str] = {}
    for node in graph.nodes:
        if isinstance(example := _example(node), torch.Tensor) and (node.users or node.op != "placeholder"):
            dtype_of(example.dtype)
        if node.op == "call_function" and not (node.target in _TABLE or _is_plain_python(node)):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            unsupported.setdefault(
                node.target, origin(node) + " (it is random; is the model in eval mode?)" * is_random
            )
        elif node.target in _WITHOUT_INDICES and any(user.args[1] and user.users for user in node.users):
            unsupported.setdefault(node.target, f"the indices of {origin(node)}")
    if unsupported:
        listed = "".join([f"\n  {line}" for line in unsupported.values()])
        raise MissingKernelError(
            f"tensord lacks these ops; torch.compiler.disable runs a function here instead:{listed}"
        )


def evaluate(node: Node, values: Mapping[Node, Any], device: str, checks: list[Check]) -> Any:
    """Record a node's ops. PyTorch's promotion differs from ours, so each result is cast to the node's dtype."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target not in _TABLE:
        return node.target(*args, **kwargs)
    example = _example(node)
    out = Output(dtype_of(getattr(example, "dtype", torch.int64)), device, node, checks)
    try:
        result = _TABLE[node.target](out, *args, **kwargs)
        if not isinstance(result, tuple | list):
            return out.cast(result) if isinstance(result, Tensor) else result
        return [
            x.astype(dtype_of(expected.dtype), copy=False)
            for x, expected in zip(result, node.meta["val"], strict=False)
        ]
    except TensordError as error:
        raise copy_error(error, f"{error.detail}\n  in {origin(node)}") from None
