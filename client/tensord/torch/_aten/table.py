"""Which function stands for which op, and how a node of a graph is passed to it."""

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
_WITHOUT_INDICES = [
    getattr(torch.ops.aten, name.format(dims)).default
    for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d")
    for dims in (2, 3)
]


class Check(NamedTuple):
    """A small tensor that comes back with the results, and a function that raises an error if its value is wrong."""

    value: Tensor
    verify: Callable[[Array], None]


class Out(NamedTuple):
    """What a node's first result must be, and the list that collects the program's checks."""

    dtype: DType
    device: str
    node: Node
    checks: list[Check]

    @property
    def widened(self) -> "Out":
        """The same, in the dtype that PyTorch computes in: float32 in place of half precision."""
        return self._replace(dtype=dtypes.compute_dtype(self.dtype))

    def cast(self, x: Any) -> Any:
        """Convert an operand to the dtype. As in PyTorch, a Python number is rounded or wraps around."""
        if isinstance(x, Tensor):
            return x.astype(self.dtype, copy=False)
        with np.errstate(all="ignore"):
            return np.asarray(x).astype(dtypes.compute_dtype(self.dtype)).astype(self.dtype).item()

    def number(self, value: Any) -> Any:
        """Convert a fill value or a bound. PyTorch refuses an integer that overflows, but takes -1 as unsigned."""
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
    """The function takes an `Out`, and then the arguments of these overloads. `OP` alone is `aten.OP.default`."""

    def register(function: F) -> F:
        for name in names.split():
            library, _, name = name.rpartition("::")
            packet, _, overload = name.partition(".")
            _TABLE[getattr(getattr(getattr(torch.ops, library or "aten"), packet), overload or "default")] = function
        return function

    return register


def _example(node: Node) -> Any:
    found = node.meta.get("val")
    return found[0] if isinstance(found, tuple | list) and found else found


def _is_plain_python(node: Node) -> bool:
    """Arithmetic on sizes, or one result of several."""
    is_number = isinstance(_example(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
    return node.target is operator.getitem or (is_number and not isinstance(node.target, torch._ops.OperatorBase))


def origin(node: Node) -> str:
    """The op, and the innermost line of the model that led to it."""
    frames = re.findall(r'File ".*', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame.startswith(f'File "{torch.__path__[0]}')] or frames
    return f"{node.target}, from {own[-1]}" if own else str(node.target)


def check_graph(graph: Graph) -> None:
    """Refuse it now, with every op that is lacking, and not one at each try."""
    lacking: dict[Any, str] = {}
    for node in graph.nodes:
        if isinstance(example := _example(node), torch.Tensor) and (node.users or node.op != "placeholder"):
            dtype_of(example.dtype)
        if node.op == "call_function" and not (node.target in _TABLE or _is_plain_python(node)):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            lacking.setdefault(node.target, origin(node) + " (it is random; is the model in eval mode?)" * is_random)
        elif node.target in _WITHOUT_INDICES and any(user.args[1] and user.users for user in node.users):
            lacking.setdefault(node.target, f"the indices of {origin(node)}")
    if lacking:
        listed = "".join([f"\n  {line}" for line in lacking.values()])
        raise MissingKernelError(
            f"tensord lacks these ops; torch.compiler.disable runs a function here instead:{listed}"
        )


def evaluate(node: Node, values: Mapping[Node, Any], device: str, checks: list[Check]) -> Any:
    """Record a node's ops. PyTorch promotes otherwise than we do, so each result is cast to the dtype that it noted."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target not in _TABLE:
        return node.target(*args, **kwargs)
    example = _example(node)
    out = Out(dtype_of(getattr(example, "dtype", torch.int64)), device, node, checks)
    try:
        result = _TABLE[node.target](out, *args, **kwargs)
        if not isinstance(result, tuple | list):
            return out.cast(result) if isinstance(result, Tensor) else result
        return [x.astype(dtype_of(own.dtype), copy=False) for x, own in zip(result, node.meta["val"], strict=False)]
    except TensordError as error:
        raise copy_error(error, f"{error.detail}\n  in {origin(node)}") from None
