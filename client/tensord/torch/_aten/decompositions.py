"""The decompositions that PyTorch applies to a graph before we lower it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from tensord.torch._aten import random
from tensord.torch._aten.grid_sampling import grid_sample
from tensord.torch._aten.overrides import OVERRIDES, checked_index
from tensord.torch._aten.table import TABLE

aten = torch.ops.aten

# These are Core ATen ops, but we have no lowering for them, so they are decomposed too.
_ALSO_DECOMPOSED = (
    aten._adaptive_avg_pool2d, aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional,
    aten.native_group_norm,
    aten.tril_indices, aten.triu_indices, aten.rrelu_with_noise_backward,
)  # fmt: skip


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions(_ALSO_DECOMPOSED)}
    table[aten._native_batch_norm_legit_no_training.default] = _batch_norm
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    for op in (aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_):
        table[op.default] = functools.partial(_without_negative_index, table[op.default])
    for op in (aten.index_fill, aten.index_fill_):
        for overload in (op.int_Scalar, op.int_Tensor):
            table[overload] = functools.partial(_with_wrapped_index, table[overload])
    for op in (aten.max_unpool2d, aten.max_unpool3d):
        table[op.default] = functools.partial(_unpool, table[op.default])
    table[aten.grid_sampler_2d.default] = grid_sample
    table[aten.linspace.default] = functools.partial(_linspace, table[aten.linspace.default])
    table |= random.DECOMPOSITIONS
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


def _unpool(decompose: Callable[..., Any], x: Any, indices: Any, output_size: Any, *rest: Any) -> Any:
    """Reject an index that is out of range, which PyTorch's decomposition would let write into another channel."""
    return decompose(x, checked_index(indices, math.prod(output_size)), output_size, *rest)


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


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    """Compute a batch norm as one scale and one shift, which depend only on weights and so are computed once."""
    wide, shape = torch.promote_types(x.dtype, torch.float32), (-1, *[1] * (x.ndim - 2))
    scale = torch.rsqrt(variance.to(wide) + eps)
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return (x * scale.reshape(shape) + shift.reshape(shape)).to(x.dtype), mean.new_empty(0), mean.new_empty(0)


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    """Decompose the fused path that `nn.TransformerEncoderLayer` takes under `no_grad`.

    Its mask is nonzero at the hidden positions.
    """
    in_projection, out_projection, (uses_gelu, norms_first, eps) = rest[:2], rest[2:4], rest[4:7]
    norms = rest[7:9], rest[9:11]
    linear1, linear2, (mask, mask_type, *_) = rest[11:13], rest[13:15], (*rest[15:], None, None)

    def attend(x: Any) -> Any:
        query, key, value = functional.linear(x, *in_projection).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (query * (width // heads) ** -0.5) @ key.mT  # scaled first, or half precision might overflow
        if mask is not None:  # a mask of type 1 is a key padding mask
            scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -torch.inf)
        return functional.linear((scores.softmax(-1) @ value).transpose(1, 2).flatten(2), *out_projection)

    def feed_forward(x: Any) -> Any:
        hidden = functional.linear(x, *linear1)
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), *linear2)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        norm = functools.partial(functional.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x
