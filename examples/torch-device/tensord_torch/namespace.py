"""array-api-compat's namespace for PyTorch, with the few functions mended whose results are not IEEE 754's."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor


def __getattr__(name: str) -> Any:
    return getattr(array_api_compat.torch, name)


def _by_parts(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch adds complex numbers as `a + 1 * b`, which turns an infinity into NaN, and loses the signs of zeros."""

    def mended(*operands: Tensor) -> Tensor:
        if not operands[0].is_complex():
            return function(*operands)
        return torch.complex(function(*[x.real for x in operands]), function(*[x.imag for x in operands]))

    return mended


add, subtract, negative, round = map(_by_parts, (torch.add, torch.subtract, torch.negative, torch.round))


def sqrt(x: Tensor) -> Tensor:
    """PyTorch's real root may be off by one in the last place. Its complex one is not."""
    return x.sqrt() if x.is_complex() else x.to(torch.complex128).sqrt().real.to(x.dtype).where(x > 0, x.sqrt())


def searchsorted(x1: Tensor, x2: Tensor, *, side: str) -> Tensor:
    return torch.searchsorted(x1.contiguous(), x2.contiguous(), side=side)  # or it warns
