"""The client's gradient tape, which records the steps of a function inside `td.grad`.

The service's tape lasts for only one request, so steps that have already run must be replayed with the `grad` step.
"""

from tensord._lazy.graph import Node, Value
from tensord.spec import dtypes
from tensord.spec.ops.gradients import stop_gradient


class Tape:
    """The steps that depend on the leaves passed to `watch`, whichever thread recorded them."""

    def __init__(self) -> None:
        self._producers: dict[str, Node] = {}

    def __contains__(self, value: Value) -> bool:
        return value.name in self._producers

    def watch(self, leaf: Value) -> None:
        assert leaf.node is not None
        self._producers[leaf.name] = leaf.node

    def record(self, node: Node, results: list[Value]) -> None:
        """Add a step if a gradient flows through it."""
        stops_gradient = node.signature.op.function is stop_gradient or (
            node.scope is not None and node.scope.is_no_grad
        )
        if not stops_gradient and any(operand in self for operand in node.operands):
            self._producers.update({value.name: node for value in results if dtypes.is_inexact(value.dtype)})

    def steps_to(self, outputs: list[Value]) -> list[Node]:
        """Return the steps that lead from the leaves to these values."""
        steps: dict[int, Node] = {}
        stack = list(outputs)
        while stack:
            node = self._producers.get(stack.pop().name)
            if node is not None and node.number not in steps:
                steps[node.number] = node
                stack += node.operands
        return list(steps.values())
