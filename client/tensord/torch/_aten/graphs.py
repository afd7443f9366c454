"""Evaluate the nodes of an FX graph through the ATen table."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tensord._lazy.failures import copy_error
from tensord.spec.dtypes import Array
from tensord.spec.errors import MissingKernelError, TensordError
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import dtype_of
from tensord.torch._aten.table import TABLE, Output, lower, result_dtype


class Check(NamedTuple):
    """A small tensor that comes back with the results, and a function that raises an error if its value is wrong."""

    value: Tensor
    verify: Callable[[Array], None]


class NodeContext(NamedTuple):
    node: Node
    checks: list[Check]

    def new_seed(self) -> Tensor:
        raise MissingKernelError("tensord lacks random ops in a compiled graph; is the model in eval mode?")

    def keep(self, x: Tensor) -> None:
        self.checks.append(Check(x, lambda _: None))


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
        if node.op == "call_function" and not (node.target in TABLE or _is_plain_python(node)):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            unsupported.setdefault(
                node.target, origin(node) + " (it is random; is the model in eval mode?)" * is_random
            )
    if unsupported:
        listed = "".join([f"\n  {line}" for line in unsupported.values()])
        raise MissingKernelError(
            f"tensord lacks these ops; torch.compiler.disable runs a function here instead:{listed}"
        )


def evaluate(node: Node, values: Mapping[Node, Any], device: str, checks: list[Check]) -> Any:
    """Record a node's ops, and return its results."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target not in TABLE:
        return node.target(*args, **kwargs)
    example = node.meta.get("val")
    examples = example if isinstance(example, tuple | list) else [example]
    arguments = torch.fx.node.map_arg(node.args, lambda argument: argument.meta.get("val"))
    out = Output(result_dtype(examples), device, node.target, examples, arguments, NodeContext(node, checks))
    try:
        return lower(out, args, kwargs)
    except TensordError as error:
        raise copy_error(error, f"{error.detail}\n  in {origin(node)}") from None
