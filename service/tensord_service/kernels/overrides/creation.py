"""Kernels that make new tensors. Random ones are drawn on the host, so that every device gets the same values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensord.spec.tensor import TensorType
from tensord_service.kernels.namespace import Native, rounded
from tensord_service.kernels.overrides.arrays import Arrays


def _full(arrays: Arrays, result: TensorType, fill_value: Any, **settings: Any) -> Native:
    out = arrays.empty(result.shape, result.dtype)
    out[...] = arrays.cast(fill_value, result.dtype)
    return out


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
    "linspace": _linspace,
    "random.uniform": _drawing(_uniform),
    "random.normal": _drawing(lambda generator, result, mean, std: generator.normal(mean, abs(std), result.shape)),
    "random.integers": _drawing(
        lambda generator, result, low, high: generator.integers(low, high, result.shape, result.dtype)
    ),
    "random.permutation": _drawing(lambda generator, result, n: generator.permutation(n)),
}
