"""Scaled dot-product attention, and the fused paths that PyTorch's attention modules take in inference."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from tensord.spec.errors import MissingKernelError
from tensord.spec.ops import layers
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output, lowers

aten = torch.ops.aten

KEY_PADDING_MASK = 1  # the `mask_type` of a mask with the dims (batch, keys)


def _settings(query: Tensor, dropout_p: float, is_causal: bool, scale: float | None) -> dict[str, Any]:
    if dropout_p:
        raise MissingKernelError("this attention op has no dropout; call scaled_dot_product_attention instead")
    return {"is_causal": is_causal, "scale": max(int(query.shape[-1]), 1) ** -0.5 if scale is None else scale}


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: Output,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> layers.Attended:
    return layers.attention(query, key, value, attn_mask, **_settings(query, dropout_p, is_causal, scale))


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    out: Output, grad: Tensor, query: Tensor, *rest: Any, attn_mask: Tensor | None = None, scale: float | None = None
) -> layers.AttentionGradients:
    key, value, result, logsumexp, dropout_p, is_causal = rest
    settings = _settings(query, dropout_p, is_causal, scale)
    return layers.attention_backward(grad, query, key, value, result, logsumexp, attn_mask, **settings)


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    proj_weight: Any,
    proj_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """Decompose the fused path of `nn.MultiheadAttention`. Its mask is nonzero at the hidden positions."""
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    query, key, value = (functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)

    scores = (query * (width // heads) ** -0.5) @ key.mT  # scaled first, or half precision might overflow
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == KEY_PADDING_MASK else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)

    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    """Decompose the fused path of `nn.TransformerEncoderLayer`."""
    projections, (uses_gelu, norms_first, eps), norms = rest[:4], rest[4:7], (rest[7:9], rest[9:11])
    linear1, linear2, (mask, mask_type, *_) = rest[11:13], rest[13:15], (*rest[15:], None, None)

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Any) -> Any:
        hidden = functional.linear(x, *linear1)
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), *linear2)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        norm = functools.partial(functional.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
