"""Kernels that make new tensors. Random ones are drawn on the host, so that every device gets the same values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.tensor import TensorType
from tensord_service.kernels.overrides.arrays import Arrays, Native, as_array, rounded


def _full(arrays: Arrays, result: TensorType, fill_value: Any, **settings: Any) -> Native:
    out = arrays.empty(result.shape, result.dtype)
    out[...] = as_array(arrays, fill_value, result.dtype)
    return out


def _arange(arrays: Arrays, result: TensorType, start: float, stop: float | None, step: float, dtype: Any) -> Native:
    return progression(arrays.xp, range(result.shape[0]), 0 if stop is None else start, step, result.dtype)


def progression(xp: Any, positions: range, start: float, step: float, dtype: DType) -> Native:
    """Some elements of an `arange`, yet to be cast to its dtype."""
    if not (isinstance(start, int) and isinstance(step, int) and dtype in dtypes.INTEGERS):
        return xp.arange(positions.start, positions.stop, dtype=dtypes.float64) * float(step) + float(start)
    counted = xp.arange(positions.start, positions.stop, dtype=dtypes.int64)
    if (start, step) == (0, 1):
        return counted
    # Arithmetic that wraps, since uint64 has values that int64 lacks.
    wrapped_start, wrapped_step = ((number + 2**63) % 2**64 - 2**63 for number in (start, step))
    return counted * wrapped_step + wrapped_start


def _linspace(arrays: Arrays, result: TensorType, start: complex, stop: complex, dtype: Any, **settings: Any) -> Native:
    return arrays.from_host(np.linspace(start * 1.0, stop * 1.0, **settings).astype(result.dtype, copy=False))


def _drawing(draw: Callable[..., Any]) -> Callable[..., Native]:
    def function(arrays: Arrays, result: TensorType, seed: int, shape: Any = (), dtype: Any = None, **law: Any) -> Any:
        return arrays.from_host(np.asarray(draw(np.random.default_rng(seed), result, **law), result.dtype))

    return function


def _uniform(generator: np.random.Generator, result: TensorType, low: float, high: float) -> Any:
    drawn = np.asarray(generator.uniform(low, high, result.shape), result.dtype)
    below_high = np.nextafter(rounded(high, result.dtype), rounded(low, result.dtype))
    return np.minimum(drawn, below_high)  # rounding may have reached `high`


FUNCTIONS: dict[str, Callable[..., Native]] = {
    "full": _full,
    "arange": _arange,
    "linspace": _linspace,
    "random.uniform": _drawing(_uniform),
    "random.normal": _drawing(lambda generator, result, mean, std: generator.normal(mean, abs(std), result.shape)),
    "random.integers": _drawing(
        lambda generator, result, low, high: generator.integers(low, high, result.shape, result.dtype)
    ),
    "random.permutation": _drawing(lambda generator, result, n: generator.permutation(n)),
}
