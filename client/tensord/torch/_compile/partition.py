"""Split a joint graph into its forward and backward passes.

Whatever the forward pass saves is downloaded and uploaded again. It therefore saves only its inputs and its seed, from
which the backward pass computes the activations a second time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import _extract_fwd_bwd_modules, _is_primal
from torch.fx import GraphModule, Node

from tensord.torch._compile.seeds import add_seed

IS_WEIGHT = "tensord_is_weight"  # The key in the `meta` of an input that stays on the service.


def partition(
    joint: GraphModule,
    inputs: object,
    *,
    num_fwd_outputs: int,
    static_lifetime_input_indices: Sequence[int] | None = None,
    **_: Any,
) -> tuple[GraphModule, GraphModule]:
    graph = joint.graph
    written = [x.mutated_input for x in graph.output_node().meta["desc"] if isinstance(x, InputMutationAOTOutput)]
    weights = set(static_lifetime_input_indices or ())

    tensors, sizes = [], []
    for position, node in enumerate(filter(_is_primal, graph.find_nodes(op="placeholder"))):
        if not isinstance(node.meta.get("val"), torch.Tensor):
            sizes.append(node)
        elif node.meta["desc"] in written:
            tensors.append(_snapshot(node))
        else:
            node.meta[IS_WEIGHT] = position in weights
            tensors.append(node)
    if seed := add_seed(graph):
        tensors.append(seed)
    return _extract_fwd_bwd_modules(joint, tensors, sizes, num_fwd_outputs=num_fwd_outputs)  # type: ignore[no-any-return]


def _snapshot(written: Node) -> Node:
    """Have the graph read a copy of an input that it overwrites, since the backward pass needs the earlier values."""
    graph = written.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        copy = graph.call_function(torch.ops.aten.clone.default, (written,))
    with written.meta["val"].fake_mode:
        copy.meta["val"] = written.meta["val"].detach().clone()
    written.replace_all_uses_with(copy, delete_user_cb=lambda user: user is not copy)
    return copy
