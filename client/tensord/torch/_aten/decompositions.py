"""The decompositions that PyTorch applies to a graph before we lower it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tensord.torch._aten import attention, grid_sampling, interpolation, losses, normalization, padding, random
from tensord.torch._aten.overrides import OVERRIDES, checked_index
from tensord.torch._aten.table import TABLE

aten = torch.ops.aten

# These are Core ATen ops, but we have no lowering for them, so they are decomposed too.
_ALSO_DECOMPOSED = (
    aten.tril_indices, aten.triu_indices, aten.rrelu_with_noise_backward,
)  # fmt: skip


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions(_ALSO_DECOMPOSED)}
    for op in (aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_):
        table[op.default] = functools.partial(_without_negative_index, table[op.default])
    for op in (aten.index_fill, aten.index_fill_):
        for overload in (op.int_Scalar, op.int_Tensor):
            table[overload] = functools.partial(_with_wrapped_index, table[overload])
    table[aten.linspace.default] = functools.partial(_linspace, table[aten.linspace.default])
    table |= random.DECOMPOSITIONS
    for module in (attention, grid_sampling, interpolation, losses, normalization, padding):
        table |= module.DECOMPOSITIONS
    table |= OVERRIDES
    return {op: function for op, function in table.items() if op not in TABLE}


def _without_negative_index(
    decompose: Callable[..., Any], x: Any, dim: int, index: Any, *args: Any, **kwargs: Any
) -> Any:
    """Reject a negative index, as PyTorch's kernel does. Its decomposition would count it from the end."""
    return decompose(x, dim, checked_index(index, x.shape[dim] if x.ndim else 1, dim % max(x.ndim, 1)), *args, **kwargs)


def _with_wrapped_index(decompose: Callable[..., Any], x: Any, dim: int, index: Any, value: Any) -> Any:
    """Make the indices of `index_fill` non-negative, since it decomposes into `index_copy`, which requires that."""
    positions = torch.arange(x.shape[dim] if x.ndim else 1, device=x.device)
    return decompose(x, dim, positions[index.reshape(-1)], value)


def _linspace(decompose: Callable[..., Any], start: Any, end: Any, steps: int, **options: Any) -> Any:
    """Compute an integer `linspace` in float64, as PyTorch's kernel does. Its decomposition truncates from float32."""
    dtype = options.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return decompose(start, end, steps, **options)
    start, end = torch.sym_int(start), torch.sym_int(end)
    positions = torch.arange(steps, device=options.get("device")).double()
    is_early = positions < torch.sym_max(steps // 2, 1)
    origin, count = torch.where(is_early, start, end), torch.where(is_early, positions, positions - (steps - 1))

    # The kernel rounds `origin + count * step` once. With the step in two parts, both products are exact.
    step = positions.new_full((), end - start) / torch.sym_max(steps - 1, 1)
    leading = step.float().double()
    return (origin + count * leading + count * (step - leading)).to(dtype)
