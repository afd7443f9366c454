"""Lowerings of the factories for which PyTorch has no decomposition: `range` and the window functions."""

import math
from collections.abc import Callable
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output, lowers


@lowers("range.step range")
def _range(out: Output, start: Any, end: Any, step: Any = 1, **_: Any) -> Tensor:
    """Unlike `arange`, this includes its end."""
    if out.dtype in dtypes.INTEGERS:
        start, end, step = int(start), int(end), int(step)
    if not (step and 0 <= (end - start) / step < math.inf):
        raise InvalidArgumentError(f"steps of {step} do not lead from {start} to {end}")
    return td.arange(int((end - start) / step + 1), device=out.device) * step + start


def _window(out: Output, length: int, periodic: bool, shape: Callable[[Tensor], Tensor]) -> Tensor:
    """Sample a function on the range 0 to 1. A periodic window leaves out the end."""
    if out.dtype not in dtypes.FLOATS:
        raise DTypeError(f"a window has a floating dtype, not {dtypes.NAMES[out.dtype]}")
    if length == 1:
        return td.ones(1, device=out.device)
    return shape(td.arange(length, dtype=dtypes.float64, device=out.device) / (length - (not periodic)))


@lowers("hamming_window hamming_window.periodic hamming_window.periodic_alpha hamming_window.periodic_alpha_beta")
def _hamming(
    out: Output, length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **_: Any
) -> Tensor:
    return _window(out, length, periodic, lambda t: alpha - beta * td.cos(math.tau * t))


@lowers("blackman_window blackman_window.periodic")
def _blackman(out: Output, length: int, periodic: bool = True, **_: Any) -> Tensor:
    return _window(out, length, periodic, lambda t: 0.42 - 0.5 * td.cos(math.tau * t) + 0.08 * td.cos(2 * math.tau * t))


@lowers("bartlett_window bartlett_window.periodic")
def _bartlett(out: Output, length: int, periodic: bool = True, **_: Any) -> Tensor:
    return _window(out, length, periodic, lambda t: 1 - abs(2 * t - 1))
