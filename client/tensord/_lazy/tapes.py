"""The steps of a function inside `td.grad`. The service's tape lives for one request, so they may have to run again."""

from tensord._lazy.graph import Node, Value
from tensord.spec import dtypes
from tensord.spec.ops.gradients import stop_gradient


class Tape:
    """It follows the data, not the context, so it also has what the function records on other threads."""

    def __init__(self) -> None:
        self._makers: dict[str, Node] = {}

    def __contains__(self, value: Value) -> bool:
        return value.name in self._makers

    def watch(self, leaf: Value) -> None:
        assert leaf.node is not None
        self._makers[leaf.name] = leaf.node

    def follow(self, node: Node, results: list[Value]) -> None:
        is_cut = node.signature.op.function is stop_gradient or (node.scope is not None and node.scope.is_no_grad)
        if not is_cut and any(operand in self for operand in node.operands):
            self._makers.update({value.name: node for value in results if dtypes.is_inexact(value.dtype)})

    def steps_to(self, ends: list[Value]) -> list[Node]:
        """The steps that lead from the leaves to these values."""
        found: dict[int, Node] = {}
        unseen = list(ends)
        while unseen:
            node = self._makers.get(unseen.pop().name)
            if node is not None and node.number not in found:
                found[node.number] = node
                unseen += node.operands
        return list(found.values())
