"""Constant folding: nodes that depend only on a graph's weights are computed once."""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def constant_nodes(graph: Graph, weights: Collection[Node]) -> tuple[set[Node], set[Node]]:
    """Return the nodes that depend on no input other than weights, and those among them that depend on a weight."""
    constant, foldable = set(weights), set(weights)
    for node in graph.nodes:
        if node.op == "call_function" and constant.issuperset(node.all_input_nodes):
            constant.add(node)
            if not foldable.isdisjoint(node.all_input_nodes):
                foldable.add(node)
    return constant, foldable


def fold_scales(graph: Graph, weights: Collection[Node]) -> None:
    """Fold a batch norm's scale into the weight of the convolution before it, to save a pass over the result."""
    constant = constant_nodes(graph, weights)[0]
    for product in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        convolution, scale = product.args
        if getattr(convolution, "target", None) is not aten.convolution.default or len(convolution.users) > 1:
            continue
        _, weight, bias, _, _, _, is_transposed, *_ = convolution.args
        if is_transposed or bias is not None or not constant.issuperset((weight, scale)):
            continue
        example, factors = weight.meta["val"], scale.meta["val"]
        sizes = [size if type(size) is int else None for size in getattr(factors, "shape", ())]
        if sizes != [example.shape[0], *[1] * (example.ndim - 2)] or factors.dtype != example.dtype:
            continue
        if example.dtype.itemsize < 4:  # the scaled weight might overflow
            continue
        with graph.inserting_before(product):
            column = graph.call_function(aten.unsqueeze.default, (scale, -1))
            scaled = graph.call_function(aten.mul.Tensor, (weight, column))
            folded = graph.call_function(convolution.target, (convolution.args[0], scaled, *convolution.args[2:]))
        column.meta["val"], scaled.meta["val"], folded.meta = factors.unsqueeze(-1), example, convolution.meta
        product.replace_all_uses_with(folded)
        graph.erase_node(product)
        graph.erase_node(convolution)
