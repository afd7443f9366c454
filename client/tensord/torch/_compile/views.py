"""Restore the aliasing of results that are overlapping views of one tensor, so a write to one shows in the others."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from tensord.torch._arrays import dim_order
from tensord.torch._compile.overlap import Region

View = Callable[[torch.Tensor], torch.Tensor]


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:  # one part of a split
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    """Return the node whose memory holds this node's result."""
    while _is_view(node):
        node = node.args[0]
    return node


def _view_steps(node: Node) -> list[Node]:
    return [*_view_steps(node.args[0]), node] if _is_view(node) else []


class SharedBases:
    """The tensors that a graph computes and returns several views of. PyTorch itself restores views of inputs."""

    def __init__(self, results: Iterable[Any]) -> None:
        by_base = defaultdict(list)
        for node in dict.fromkeys(results):
            if isinstance(node, Node) and base_of(node).op == "call_function":
                by_base[base_of(node)].append(node)
        self._groups = {base: nodes for base, nodes in by_base.items() if len(nodes) > 1}

        steps = [step for nodes in self._groups.values() for node in nodes for step in _view_steps(node)]
        self.needed = {operand for step in steps for operand in step.all_input_nodes}

    def overlapping(self, values: Mapping[Node, Any]) -> dict[Node, tuple[Node, View]]:
        """Map each result that overlaps another to its base, and to a function that takes the view on this machine."""
        results: dict[Node, tuple[Node, View]] = {}
        for base, nodes in self._groups.items():
            views = {node: _replay(_view_steps(node), values) for node in nodes}
            example = base.meta["val"]
            layout = torch.empty_permuted(values[base].shape, dim_order(example), dtype=example.dtype, device="meta")
            examples = [view(layout) for view in views.values()]
            regions = [Region.of(x, x.storage_offset() * x.itemsize) for x in examples]
            if any(one.overlaps(other) for one, other in itertools.combinations(regions, 2)):
                results |= {node: (base, view) for node, view in views.items()}
        return results


def _replay(steps: Sequence[Node], values: Mapping[Node, Any]) -> View:
    """Return a function that applies these view ops to a local tensor."""
    calls = [(step.target, *torch.fx.node.map_arg((step.args[1:], step.kwargs), values.__getitem__)) for step in steps]

    def view(x: torch.Tensor) -> torch.Tensor:
        for function, args, kwargs in calls:
            x = function(x, *args, **kwargs)
        return x

    return view
