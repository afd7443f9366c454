"""Raise an error wherever PyTorch's compiler would lose a gradient silently."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule

from tensord.spec.errors import MissingKernelError


def refuse_unfinished_transforms(module: GraphModule) -> None:
    """Refuse a graph that returns the inner tensors of a `torch.func` transform, whose history would be lost."""
    for node in module.graph.output_node().all_input_nodes:
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and torch._C._functorch.is_gradtrackingtensor(example):
            raise MissingKernelError(
                "a compiled function cannot return the function that torch.func.vjp gives; "
                "call it inside the compiled function, with no graph break in between"
            )


def guard_gradients(compiled: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """Wrap a compiled graph so that it refuses forward-mode tangents and second derivatives that it would drop."""
    makes_duals = any("make_dual" in str(node.target) for node in module.graph.nodes)

    def call(*inputs: Any) -> Any:
        if forward_ad._current_level >= 0 and (makes_duals or any(map(_is_dual, inputs))):
            raise MissingKernelError(
                "a compiled function cannot carry a forward-mode tangent in or out; call torch.func.jvp inside it"
            )

        versions = [(x, x._version) for x in inputs if isinstance(x, torch.Tensor) and x.grad_fn is not None]
        results = compiled(*inputs)
        # PyTorch refuses a double backward through the tensors that were saved, but a written input is saved as a copy.
        if written := [x for x, version in versions if x._version != version]:
            for x in (*results, *written):
                if getattr(x, "grad_fn", None) is not None:
                    x.grad_fn.register_prehook(_refuse_create_graph)
        return results

    return call


def _refuse_create_graph(gradients: object) -> None:
    if torch.is_grad_enabled():
        raise MissingKernelError("a compiled function has no double backward; call backward without create_graph")


def _is_dual(x: object) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None
