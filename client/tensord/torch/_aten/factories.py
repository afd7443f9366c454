"""Lowerings of the factories of sequences, of the indices of triangles, and of window functions."""

import math
from collections.abc import Callable
from typing import Any

import torch

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.sizes import size_max
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output, lowers

_FLOAT32_MAX = float(dtypes.finfo(dtypes.float32).max)


@lowers("range.step range")
def _range(out: Output, start: Any, end: Any, step: Any = 1, **_: Any) -> Any:
    """Unlike `arange`, this includes its end."""
    if out.dtype in dtypes.INTEGERS:
        start, end, step = int(start), int(end), int(step)
    if not (step and 0 <= (end - start) / step < math.inf):
        raise InvalidArgumentError(f"steps of {step} do not lead from {start} to {end}")
    return td.arange(int((end - start) / step + 1), device=out.device) * step + start


def _end_of_sequence(out: Output, end: Any) -> Tensor:
    """Round an end to the result's dtype, as PyTorch's kernels do, and then widen it to double precision."""
    if not isinstance(end, Tensor):
        end = td.full((), end, dtype=dtypes.complex128 if isinstance(end, complex) else None, device=out.device)
    return td.astype(out.cast(end), dtypes.to_double(dtypes.to_inexact(out.dtype)))


@lowers("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def _linspace(out: Output, start: Any, end: Any, steps: int, **_: Any) -> Tensor:
    return evenly_spaced(_end_of_sequence(out, start), _end_of_sequence(out, end), steps)


def evenly_spaced(start: Tensor, end: Tensor, count: int, step: Tensor | None = None) -> Tensor:
    """Return `count` numbers from `start` to `end`. As in PyTorch, each is measured from the nearer end."""
    step = (end - start) / size_max(count - 1, 1) if step is None else step
    positions = td.arange(count, device=start.device)
    is_early = positions < size_max(count // 2, 1)
    origin, distance = td.where(is_early, start, end), td.where(is_early, positions, positions - (count - 1))
    if step.dtype != dtypes.float64:
        return origin + distance * step

    # The kernel rounds `origin + distance * step` once, which decides an integer's truncation. With the step in two
    # parts, both products are exact.
    leading = td.where(abs(step) < _FLOAT32_MAX, step.astype(dtypes.float32).astype(dtypes.float64), step)
    return origin + distance * leading + distance * (step - leading)


@lowers("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor")
def _logspace(out: Output, start: Any, end: Any, steps: int, base: float = 10.0, **_: Any) -> Tensor:
    return td.pow(base, _linspace(out, start, end, steps))


def _triangle_indices(out: Output, starts: Tensor, stops: Tensor) -> Tensor:
    """Return the rows and columns of the elements, given the range of columns in each row."""
    ends = td.cumsum(stops - starts, 0)
    positions = td.arange(int(out.examples[0].shape[1]), device=out.device)
    rows = td.searchsorted(ends, positions, side="right")
    return td.stack([rows, positions + (stops - ends)[rows]])


@lowers("tril_indices")
def _tril_indices(out: Output, row: int, col: int, offset: int = 0, **_: Any) -> Tensor:
    stops = td.clip(td.arange(row, device=out.device) + (offset + 1), 0, col)
    return _triangle_indices(out, td.zeros_like(stops), stops)


@lowers("triu_indices")
def _triu_indices(out: Output, row: int, col: int, offset: int = 0, **_: Any) -> Tensor:
    starts = td.clip(td.arange(row, device=out.device) + offset, 0, col)
    return _triangle_indices(out, starts, td.full_like(starts, col))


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


def _kaiser(length: int, periodic: bool = True, beta: float = 12.0, *, dtype: Any = None, **options: Any) -> Any:
    """This one is a decomposition, because it needs PyTorch's Bessel function."""
    positions = torch.arange(length, dtype=torch.float64, device=options.get("device"))
    heights = torch.ones_like(positions) if length == 1 else 1 - (2 * positions / (length - (not periodic)) - 1) ** 2
    window = torch.i0(beta * heights.sqrt()) / positions.new_full((), beta).i0()
    return window.to(dtype or torch.get_default_dtype())


DECOMPOSITIONS = {getattr(torch.ops.aten.kaiser_window, name): _kaiser for name in ("default", "periodic", "beta")}
