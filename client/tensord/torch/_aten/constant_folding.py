"""What comes of a graph's weights alone is computed once, so work is moved there where it can be."""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def of_weights_alone(graph: Graph, weights: Collection[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that need no input, and those among them that need a weight."""
    constant, fixed = set(weights), set(weights)
    for node in graph.nodes:
        if node.op == "call_function" and constant.issuperset(node.all_input_nodes):
            constant.add(node)
            if not fixed.isdisjoint(node.all_input_nodes):
                fixed.add(node)
    return constant, fixed


def fold_scales(graph: Graph, weights: Collection[Node]) -> None:
    """A convolution takes the scale of the batch norm after it into its weight, which saves a pass over its result."""
    constant = of_weights_alone(graph, weights)[0]
    for product in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        convolution, scale = product.args
        if getattr(convolution, "target", None) is not aten.convolution.default or len(convolution.users) > 1:
            continue
        _, weight, bias, _, _, _, is_transposed, *_ = convolution.args
        if is_transposed or bias is not None or not constant.issuperset((weight, scale)):
            continue
        example, factors = weight.meta["val"], scale.meta["val"]
        sizes = [own if type(own) is int else None for own in getattr(factors, "shape", ())]
        if sizes != [example.shape[0], *[1] * (example.ndim - 2)] or factors.dtype != example.dtype:
            continue
        if example.dtype.itemsize < 4:  # the scaled weight might overflow
            continue
        with graph.inserting_before(product):
            upright = graph.call_function(aten.unsqueeze.default, (scale, -1))
            scaled = graph.call_function(aten.mul.Tensor, (weight, upright))
            folded = graph.call_function(convolution.target, (convolution.args[0], scaled, *convolution.args[2:]))
        upright.meta["val"], scaled.meta["val"], folded.meta = factors.unsqueeze(-1), example, convolution.meta
        product.replace_all_uses_with(folded)
        graph.erase_node(product)
        graph.erase_node(convolution)
