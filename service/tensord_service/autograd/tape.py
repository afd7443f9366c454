"""The autograd tape. A tensor that requires a gradient points at the node that made it, like PyTorch's `grad_fn`.

Only tensors and later nodes refer to a node, so it is freed once nothing can be differentiated through it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensord.spec import dtypes
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.autograd.rules import RULES
from tensord_service.autograd.rules.common import TensorInfo
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet, autograd_key
from tensord_service.dispatch.tensor import Tensor

_numbers = itertools.count()


class Edge(NamedTuple):
    """Connects an operand of a node to the earlier node that produced it.

    `result` is its index among that node's results.
    """

    argument: str
    item: int | None  # its position, in an argument that is a list
    like: TensorInfo
    node: "Node"
    result: int


class Node:
    """One recorded op, with the arguments and results that its derivative rule needs. A leaf has no op."""

    __slots__ = ("count", "edges", "number", "op", "results", "saved")

    def __init__(self, op: Op | None = None, count: int = 1) -> None:
        self.op, self.count, self.number = op, count, next(_numbers)
        self.edges: Sequence[Edge] = ()
        self.saved: dict[str, Any] = {}
        self.results: Sequence[Tensor] = ()  # detached, or they and this node would keep each other alive


class Tracked(Tensor):
    """A tensor that requires a gradient. It has its backend's autograd key as well as the backend's own key."""

    __slots__ = ("node", "plain", "result")

    def __init__(self, plain: Tensor, node: Node, result: int) -> None:
        keys = plain.keys.add(autograd_key(plain.keys.highest()))
        super().__init__(plain.data, plain.dtype, plain.meta, plain.device, keys, plain.allocation)
        self.plain, self.node, self.result = plain, node, result

    def detached(self) -> Tensor:
        return self.plain


def leaf(x: Tensor) -> Tracked:
    """Return a tensor with the same values that requires a gradient and has no history."""
    return Tracked(x.detached(), Node(), 0)


def attached(results: Sequence[Tensor], node: Node) -> list[Tensor]:
    """Return a node's results, with the floating-point and complex ones pointing at that node."""
    return [Tracked(x, node, position) if dtypes.is_inexact(x.dtype) else x for position, x in enumerate(results)]


def record(dispatcher: Dispatcher, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    """Run an op on its backend, and add a node for it to the tape. This is the kernel of all seven autograd keys.

    An op that has no derivative rule is recorded too, and raises an error only if the backward pass reaches it.
    """
    detached = op.replace(arguments, _detach_operand)
    results = [x.detached() for x in dispatcher.redispatch(op, keys, detached, below=DispatchKey.Autograd)]
    if not any(dtypes.is_inexact(x.dtype) for x in results):
        return results
    node = Node(op, len(results))
    node.edges = list(_edges(op, arguments))
    rule = RULES.get(op.name, {})
    for name in {name for edge in node.edges if edge.argument in rule for name in rule[edge.argument].needs}:
        if name == "out":
            node.results = results
        elif name == "likes":
            node.saved[name] = op.replace(arguments, TensorInfo.of)
        else:
            node.saved[name] = arguments[name]
    return attached(results, node)


def _detach_operand(operand: Tensor) -> Tensor:
    operand.is_donated = False  # the tape may save it, so the kernel must not overwrite it
    return operand.detached()


def _edges(op: Op, arguments: Arguments) -> Iterator[Edge]:
    for name in op.tensor_parameters:
        value = arguments[name]
        for item, operand in enumerate(value) if type(value) is tuple else [(None, value)]:
            if isinstance(operand, Tracked):
                yield Edge(name, item, TensorInfo.of(operand), operand.node, operand.result)
