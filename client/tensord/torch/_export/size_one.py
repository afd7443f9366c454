"""Find out whether an exported graph also holds where a dynamic dim has the size 1.

PyTorch traces as if every dynamic size were at least 2, and records no guard for `if len(x) == 1` or `x.squeeze()`.
A batch of one is too common to refuse, so the graph is compared with the module at that size.
"""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tensord.spec.errors import MissingKernelError
from tensord.torch._export.capture import split_placeholders
from tensord.torch._export.sizes import expression_of
from tensord.torch._export.weights import weights_of

_MAX_SYMBOLS = 5  # Every combination of this many is tried. Any further symbol must be at least 2.


def size_one_conditions(
    exported: ExportedProgram, module: torch.nn.Module, leaves: Sequence[Any], roots: Sequence[sympy.Symbol]
) -> list[Any]:
    """Return conditions on these symbols, which exclude each combination of ones for which the graph does not hold."""
    examples = [node.meta.get("val") for node in split_placeholders(exported)[1]]
    tried = roots[:_MAX_SYMBOLS]
    holds = {
        group: _agrees_with_module(exported, module, list(map(functools.partial(_shrunk, group), leaves, examples)))
        for count in range(len(tried))
        for group in itertools.combinations(tried, count + 1)
    }
    possible = [root for root in roots if any(root in group and holds[group] for group in holds)]
    conditions = [sympy.Ge(root, 2, evaluate=False) for root in roots if root not in possible]
    for group in holds:
        if not holds[group] and set(group) <= set(possible):
            differences = [(sympy.Ge if root in group else sympy.Lt)(root, 2, evaluate=False) for root in possible]
            conditions.append(sympy.Or(*differences))
    return conditions


def _shrunk(group: Sequence[sympy.Symbol], x: Any, example: Any) -> Any:
    """Cut an input to the shape that it has when the symbols of the group are 1."""
    if not isinstance(x, torch.Tensor):
        return x
    for dim, size in enumerate(example.shape):
        if (expression := expression_of(size)).free_symbols & set(group):
            length = expression.subs(dict.fromkeys(group, 1)).subs(size.node.shape_env.backed_var_to_val)
            x = x.narrow(dim, 0, max(int(length), 0))
    if x.is_floating_point():  # An example of zeros would hide most differences.
        return x + torch.rand(x.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    return x.contiguous()


class _OnDevice(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a graph that was traced on the CPU on another device."""

    def __init__(self, module: torch.fx.GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self._device = device

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return target(*args, **{**kwargs, "device": self._device} if "device" in kwargs else kwargs)


def _agrees_with_module(exported: ExportedProgram, module: torch.nn.Module, leaves: Sequence[Any]) -> bool:
    """Return whether the graph and the module give the same results for arguments with these leaves."""
    device = next((weight.tensor.device for weight in weights_of(module)), torch.device("cpu"))
    leaves = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), leaves)
    weights, inputs = split_placeholders(exported)
    values = {node: x.to(device) for node, (_, x) in weights.items()} | dict(zip(inputs, leaves, strict=True))
    args, kwargs = pytree.tree_unflatten(leaves, exported.call_spec.in_spec)
    try:
        with warnings.catch_warnings(action="ignore"):
            results = _OnDevice(exported.graph_module, device).run(initial_env=values)
            expected = pytree.tree_leaves(module(*args, **kwargs))
        return all(_is_close(x, y) for x, y in zip(results, expected, strict=True))
    except MissingKernelError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError):
        return False  # One of them does not work at these sizes.


def _is_close(x: Any, y: Any) -> bool:
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return type(x) is type(y) and x == y
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return False
    y = y.to(x.device)
    if not x.numel() or not (x.is_floating_point() or x.is_complex()):
        return bool((x == y).all())
    tolerance = torch.finfo(x.dtype).eps ** 0.5  # The graph's decompositions round differently.
    scale = float(y.abs().nan_to_num(0, 0).max())
    return bool(torch.isclose(x, y, rtol=0, atol=tolerance * scale, equal_nan=True).all())
