"""Casts. XLA on the CPU takes a subnormal number for zero, so those that must be exact work on the bits."""

from typing import Any

import numpy as np
from jax import lax
from jax import numpy as jnp

from tensord.spec import dtypes
from tensord.spec.dtypes import DType, float32, float64, uint64


def cast(x: Any, dtype: DType) -> Any:
    if x.dtype == dtype and not x.weak_type:
        return x
    return x != 0 if dtype == dtypes.bool_ else lax.convert_element_type(x, dtype)


def working(x: Any) -> Any:
    """Half precision is computed in float32, and rounded once."""
    return cast(x, dtypes.compute_dtype(x.dtype))


def bits(x: Any, kind: str = "u") -> Any:
    return lax.bitcast_convert_type(x, np.dtype(f"{kind}{x.dtype.itemsize}"))


def to_double(x: Any) -> Any:
    """A float as float64, with subnormal numbers and the payload of a NaN."""
    if x.dtype == float64:
        return x
    limits, top, raw = dtypes.finfo(x.dtype), 8 * x.dtype.itemsize - 1, bits(x).astype(uint64)
    size, fraction = raw & ((1 << top) - 1), raw & ((1 << limits.nmant) - 1)
    exponent, highest = size >> limits.nmant, (1 << limits.nexp) - 1
    moved = (
        jnp.where(exponent == highest, 0x7FF, exponent + (1023 - highest // 2)) << 52 | fraction << 52 - limits.nmant
    )
    subnormal = bits(fraction.astype(float64) * float(limits.smallest_subnormal))
    return lax.bitcast_convert_type(raw >> top << 63 | jnp.where(exponent == 0, subnormal, moved), float64)


def from_double(x: Any, dtype: DType) -> Any:
    """The inverse of `to_double`. Half precision is rounded to float32 first, as in PyTorch."""
    if dtype == float64:
        return x
    limits, top, raw = dtypes.finfo(dtype), 8 * dtype.itemsize - 1, bits(x)
    lead, size = 1 << limits.nmant, bits(cast(x.astype(float32), dtype)).astype(uint64) & ((1 << top) - 1)
    if dtype != dtypes.float16:  # whose subnormal numbers are normal in float32
        steps = jnp.rint(jnp.abs(x) / float(limits.smallest_subnormal))
        size = jnp.where(steps < lead, steps.astype(uint64), size)
    payload = raw << 12 >> 64 - limits.nmant
    nan = (1 << top) - lead | jnp.where(payload == 0, lead // 2, payload)  # without one, it would be an infinity
    narrow = raw >> 63 << top | jnp.where(jnp.isnan(x), nan, size)
    return lax.bitcast_convert_type(narrow.astype(f"u{dtype.itemsize}"), dtype)
