"""The ops whose kernels in PyTorch refuse integers and bool, although their meta kernels accept them.

Their results have the operand's dtype, so computing them anyway would truncate them to nonsense.
"""

from collections.abc import Callable
from typing import Any

import torch

from tensord.spec.errors import DTypeError

_NAMES = frozenset((
    "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "_log_softmax", "_prelu_kernel", "_softmax", "binary_cross_entropy",
    "celu", "elu", "gelu", "glu", "grid_sampler_2d", "grid_sampler_3d", "hardshrink", "hardsigmoid", "hardswish",
    "huber_loss", "hypot", "leaky_relu", "lerp", "log_sigmoid_forward", "logaddexp", "logaddexp2", "logcumsumexp",
    "mish", "nextafter", "silu", "smooth_l1_loss", "soft_margin_loss", "softplus", "std", "std_mean", "var", "var_mean",
))  # fmt: skip


def check_operands(op: Any, args: Any) -> None:
    """Raise an error if `op` is one of these ops, and none of its tensors is floating or complex."""
    if op._opname not in _NAMES:
        return
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    if tensors and not any(x.is_floating_point() or x.is_complex() for x in tensors):
        raise DTypeError(f"{op._opname} is not implemented for {tensors[0].dtype}; convert it to a floating dtype")


def with_checked_operands(op: Any, decompose: Callable[..., Any]) -> Callable[..., Any]:
    def checking(*args: Any, **kwargs: Any) -> Any:
        check_operands(op, args)
        return decompose(*args, **kwargs)

    return checking if op._opname in _NAMES else decompose
