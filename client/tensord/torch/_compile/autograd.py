"""Raise an error wherever a gradient would be lost silently, since a compiled graph has no backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

from tensord.spec.errors import MissingKernelError

_INFERENCE_ONLY = 'torch.compile(backend="tensord") is for inference'


def refuse_tracked_writes(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Refuse a graph that changes an input's autograd history. Dynamo's example values show whether it does."""
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        example = node.meta.get("example_value")
        if getattr(example, "grad_fn", None) is not None and (x.grad_fn is None or example._version > x._version):
            raise MissingKernelError(
                f"{_INFERENCE_ONLY}, and this function writes a value that requires a gradient into one of its "
                "inputs; call it under torch.no_grad()"
            )


def refuse_unfinished_transforms(module: GraphModule) -> None:
    """Refuse a graph that returns the inner tensors of a `torch.func` transform, whose history would be lost."""
    for node in module.graph.output_node().all_input_nodes:
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and torch._C._functorch.is_gradtrackingtensor(example):
            raise MissingKernelError(
                f"{_INFERENCE_ONLY}, and cannot return the function that torch.func.vjp gives; "
                "call it inside the compiled function, with no graph break in between"
            )


def detach_results(module: GraphModule) -> list[int]:
    """Detach the results that require a gradient, so that PyTorch builds no backward graph. Return their positions.

    Gradients stay enabled inside the graph, where `torch.func.grad` and its relatives need them.
    """
    output = module.graph.output_node()
    results = list(output.args[0])
    positions = [position for position, node in enumerate(results) if _requires_grad(node)]
    with module.graph.inserting_before(output):
        for position in positions:
            results[position] = module.graph.call_method("detach", (results[position],))
    output.args = (tuple(results),)
    module.recompile()
    return positions


def _requires_grad(node: object) -> bool:
    return isinstance(node, Node) and getattr(node.meta.get("example_value"), "requires_grad", False)


class GradientGuard:
    """Calls a compiled graph, and links its detached results to its inputs by a backward node that raises an error."""

    def __init__(self, compiled: Callable[..., Any], module: GraphModule, detached: Sequence[int]) -> None:
        self._compiled = compiled
        self._detached = detached
        self._makes_duals = any("make_dual" in str(node.target) for node in module.graph.nodes)

    def __call__(self, *inputs: Any) -> Any:
        if forward_ad._current_level >= 0 and (self._makes_duals or any(map(_is_dual, inputs))):
            raise MissingKernelError(
                f"{_INFERENCE_ONLY}, and cannot carry a forward-mode tangent in or out; "
                "call torch.func.jvp inside the compiled function"
            )

        results = self._compiled(*inputs)
        if not self._detached:
            return results

        # `autograd.grad` runs only the nodes on a path to the tensors that it was asked about, so each needs an edge.
        tracked = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
        results = list(results)
        with torch.enable_grad():  # the graph may have left gradients off
            anchor = torch.empty(0, requires_grad=True)
            linked = _NoBackward.apply([results[position] for position in self._detached], anchor, *tracked)
        for position, result in zip(self._detached, linked, strict=True):
            results[position] = result
        return results


def _is_dual(x: object) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, results: Sequence[torch.Tensor], *tracked: torch.Tensor) -> Any:
        return tuple([x.detach() for x in results])  # PyTorch forbids writing to a view that a Function returns

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a compiled function may call `backward`
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise MissingKernelError(
            f"{_INFERENCE_ONLY}, and has no backward pass; train the model itself, "
            "or call torch.func.grad inside the compiled function"
        )
