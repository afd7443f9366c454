"""Casts. XLA on the CPU flushes subnormal numbers to zero, so the casts that must be exact work on the bits."""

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


def widen(x: Any) -> Any:
    """Cast half precision to float32, so that it is computed there and rounded once."""
    return cast(x, dtypes.compute_dtype(x.dtype))


def bits(x: Any, kind: str = "u") -> Any:
    """Reinterpret the bits of `x` as unsigned integers, or as signed ones if `kind` is "i"."""
    return lax.bitcast_convert_type(x, np.dtype(f"{kind}{x.dtype.itemsize}"))


def to_double(x: Any) -> Any:
    """Widen a float to float64, keeping subnormal numbers and the payload of a NaN."""
    if x.dtype == float64:
        return x
    limits, sign_bit, raw = dtypes.finfo(x.dtype), 8 * x.dtype.itemsize - 1, bits(x).astype(uint64)
    magnitude, fraction = raw & ((1 << sign_bit) - 1), raw & ((1 << limits.nmant) - 1)
    exponent, max_exponent = magnitude >> limits.nmant, (1 << limits.nexp) - 1
    wide_exponent = jnp.where(exponent == max_exponent, 0x7FF, exponent + (1023 - max_exponent // 2))
    normal = wide_exponent << 52 | fraction << 52 - limits.nmant
    subnormal = bits(fraction.astype(float64) * float(limits.smallest_subnormal))
    return lax.bitcast_convert_type(raw >> sign_bit << 63 | jnp.where(exponent == 0, subnormal, normal), float64)


def from_double(x: Any, dtype: DType) -> Any:
    """Undo `to_double`. Half precision is rounded to float32 first, as in PyTorch."""
    if dtype == float64:
        return x
    limits, sign_bit, raw = dtypes.finfo(dtype), 8 * dtype.itemsize - 1, bits(x)
    exponent_unit = 1 << limits.nmant
    magnitude = bits(cast(x.astype(float32), dtype)).astype(uint64) & ((1 << sign_bit) - 1)
    if dtype != dtypes.float16:  # The subnormal numbers of float16 are normal in float32.
        steps = jnp.rint(jnp.abs(x) / float(limits.smallest_subnormal))
        magnitude = jnp.where(steps < exponent_unit, steps.astype(uint64), magnitude)
    payload = raw << 12 >> 64 - limits.nmant
    # A zero payload would make it an infinity.
    nan = (1 << sign_bit) - exponent_unit | jnp.where(payload == 0, exponent_unit // 2, payload)
    narrow = raw >> 63 << sign_bit | jnp.where(jnp.isnan(x), nan, magnitude)
    return lax.bitcast_convert_type(narrow.astype(f"u{dtype.itemsize}"), dtype)
