"""Turn the checks that PyTorch wraps in `with_effects`, such as that of a singular matrix, back into plain nodes."""

import torch
from torch.fx import Graph

from tensord.torch._aten import TABLE


def unwrap_effects(graph: Graph) -> None:
    """Call each wrapped op directly, and pass its token on unchanged. The nodes run in order without the tokens."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, op, *args = node.args
        if op not in TABLE or op._schema.returns:
            continue
        for user in list(node.users):
            user.replace_all_uses_with(token)
            graph.erase_node(user)
        with graph.inserting_before(node):
            graph.call_function(op, tuple(args), node.kwargs).meta.update(node.meta, val=None)
        graph.erase_node(node)
