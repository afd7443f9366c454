"""Kernels that create tensors. Random values are drawn on the host, so that every device gets the same ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensord.spec.tensor import TensorType
from tensord_service.kernels.namespace import Native, round_scalar
from tensord_service.kernels.overrides.arrays import Arrays


def _full(arrays: Arrays, result: TensorType, fill_value: Any, **settings: Any) -> Native:
    out = arrays.empty(result.shape, result.dtype)
    out[...] = arrays.cast(fill_value, result.dtype)
    return out


def _linspace(arrays: Arrays, result: TensorType, start: complex, stop: complex, dtype: Any, **settings: Any) -> Native:
    return arrays.from_host(np.linspace(start * 1.0, stop * 1.0, **settings).astype(result.dtype, copy=False))


def _random_kernel(draw: Callable[..., Any]) -> Callable[..., Native]:
    def function(
        arrays: Arrays, result: TensorType, seed: int, shape: Any = (), dtype: Any = None, **parameters: Any
    ) -> Any:
        return arrays.from_host(np.asarray(draw(np.random.default_rng(seed), result, **parameters), result.dtype))

    return function


def _uniform(generator: np.random.Generator, result: TensorType, low: float, high: float) -> Any:
    samples = np.asarray(generator.uniform(low, high, result.shape), result.dtype)
    below_high = np.nextafter(round_scalar(high, result.dtype), round_scalar(low, result.dtype))
    return np.minimum(samples, below_high)  # Rounding may have reached `high`.


FUNCTIONS: dict[str, Callable[..., Native]] = {
    "full": _full,  # Faster: it fills a pooled buffer.
    # Needed: NumPy computes these for every device, so they have no Array API kernel.
    "linspace": _linspace,
    "random.uniform": _random_kernel(_uniform),
    "random.normal": _random_kernel(
        lambda generator, result, mean, std: generator.normal(mean, abs(std), result.shape)
    ),
    "random.integers": _random_kernel(
        lambda generator, result, low, high: generator.integers(low, high, result.shape, result.dtype)
    ),
    "random.permutation": _random_kernel(lambda generator, result, n: generator.permutation(n)),
}
