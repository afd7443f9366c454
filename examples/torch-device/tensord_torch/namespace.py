"""array-api-compat's namespace for PyTorch, with fixes for the few functions that depart from IEEE 754."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor


def __getattr__(name: str) -> Any:
    return getattr(array_api_compat.torch, name)


def _by_parts(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Apply a function to the real and imaginary parts separately.

    PyTorch adds complex numbers as `a + 1 * b`, which turns an infinity into NaN, and loses the signs of zeros.
    """

    def fixed(*operands: Tensor) -> Tensor:
        if not operands[0].is_complex():
            return function(*operands)
        return torch.complex(function(*[x.real for x in operands]), function(*[x.imag for x in operands]))

    return fixed


add, subtract, negative, round = map(_by_parts, (torch.add, torch.subtract, torch.negative, torch.round))


def sqrt(x: Tensor) -> Tensor:
    """Take real roots in complex128, since PyTorch's real `sqrt` may be off by one in the last place."""
    return x.sqrt() if x.is_complex() else x.to(torch.complex128).sqrt().real.to(x.dtype).where(x > 0, x.sqrt())


def searchsorted(x1: Tensor, x2: Tensor, *, side: str) -> Tensor:
    return torch.searchsorted(x1.contiguous(), x2.contiguous(), side=side)  # or it warns
