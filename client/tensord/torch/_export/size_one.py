"""Find out whether an exported graph also holds where a dynamic dim has the size 1.

PyTorch traces as if every dynamic size were at least 2, and records no guard for `if len(x) == 1` or `x.squeeze()`.
A batch of one is too common to refuse, so the graph is compared with the module at that size.
"""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from tensord.torch._export.capture import agrees_with_module, split_placeholders
from tensord.torch._export.sizes import expression_of


def groups_that_cannot_be_one(
    exported: ExportedProgram, module: torch.nn.Module, leaves: Sequence[Any], roots: Sequence[sympy.Symbol]
) -> list[list[sympy.Symbol]]:
    """Try each of these symbols at 1, and then all that passed at once. Return the groups that failed."""
    examples = [node.meta.get("val") for node in split_placeholders(exported)[1]]

    def holds(group: Sequence[sympy.Symbol]) -> bool:
        return agrees_with_module(exported, module, list(map(functools.partial(_shrunk, group), leaves, examples)))

    failed = [[root] for root in roots if not holds([root])]
    passed = [root for root in roots if [root] not in failed]
    return failed if len(passed) < 2 or holds(passed) else [*failed, passed]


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
