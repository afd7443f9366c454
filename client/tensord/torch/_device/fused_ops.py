"""Keep attention and RMS norm whole on the device, and give `nn.TransformerEncoder` its path for padded batches."""

import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from tensord.spec.errors import MissingKernelError
from tensord.torch._aten.attention import KEY_PADDING_MASK
from tensord.torch._device.dispatch import kernel_for

aten = torch.ops.aten
_Key = torch._C.DispatchKey


def register(library: torch.library.Library) -> None:
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl(aten.scaled_dot_product_attention.default, _attention, key)
        library.impl(aten._nested_tensor_from_mask.default, _PaddedBatch, key)
    library.impl(aten._nested_tensor_from_mask_left_aligned.default, _is_left_aligned, "PrivateUse1")
    library.impl(aten._fused_rms_norm.default, kernel_for(aten._fused_rms_norm.default), "PrivateUse1")


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Use the fused op where the CPU would. PyTorch's own kernel takes the other calls, and reports invalid ones."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    is_valid = query.dtype == key.dtype == value.dtype and query.numel() > 0
    is_valid &= attn_mask is None or attn_mask.dtype in (torch.bool, torch.float32, query.dtype)
    backend = aten._fused_sdp_choice.default._op_dk(_Key.CPU, *arguments, **options) if is_valid else None
    if backend != SDPBackend.FLASH_ATTENTION.value:
        return aten.scaled_dot_product_attention.default._op_dk(_Key.CompositeImplicitAutograd, *arguments, **options)

    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -math.inf))
    return aten._scaled_dot_product_flash_attention_for_cpu.default(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def _is_left_aligned(x: torch.Tensor, mask: torch.Tensor) -> bool:
    return not (mask[:, 1:] & ~mask[:, :-1]).any()


class _PaddedBatch(torch.Tensor):  # type: ignore[misc]
    """Takes the place of the nested tensor that `nn.TransformerEncoder` passes through its layers in inference."""

    padded: torch.Tensor
    mask: torch.Tensor

    def __new__(cls, padded: torch.Tensor, mask: torch.Tensor, mask_check: bool = True) -> Any:
        batch = torch.Tensor._make_wrapper_subclass(cls, padded.shape, dtype=padded.dtype, device=padded.device)
        batch.padded, batch.mask = padded, mask
        return batch

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        batch = args[0]
        if op is aten._transformer_encoder_layer_fwd.default:
            return cls(op(batch.padded, *args[1:18], ~batch.mask, KEY_PADDING_MASK), batch.mask)
        if op is aten.to_padded_tensor.default:
            return torch.where(batch.mask[..., None], batch.padded, args[1])
        raise MissingKernelError(
            f"tensord lacks {op} for nested tensors; create the TransformerEncoder with enable_nested_tensor=False"
        )
