"""The associative function of each of the five scans, and the states that those functions combine."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import lax
from jax import numpy as jnp

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import scans
from tensord.spec.ops.definition import Op, Tag
from tensord_service.backends.xla.lowerings.associative import Reducer, State, select_state
from tensord_service.backends.xla.lowerings.casts import bits
from tensord_service.backends.xla.lowerings.functions import log1p, log_add
from tensord_service.kernels.namespace import Native


class ScanRule(NamedTuple):
    """How one scan runs.

    `to_state` converts elements to states, `reducer` combines them, and `from_state` converts back. For cummin and
    cummax, the caller appends the indices to the state.
    """

    reducer: Reducer
    to_state: Callable[[Native], State] = lambda x: (x,)
    from_state: Callable[[State], Native] = lambda state: state[0]


def rule_for(op: Op, dtype: DType) -> ScanRule:
    if Tag.SELECTS_INDEX in op.tags:
        reducer = partial(_extreme, op.function is scans.cummin, dtype)
        if dtype not in dtypes.FLOATS:
            return ScanRule(reducer)
        return ScanRule(reducer, lambda x: (bits(x, "i"),), lambda state: lax.bitcast_convert_type(state[0], dtype))
    if op.function is scans.cumsum:
        return ScanRule(lambda a, b: (a[0] + b[0],))
    if op.function is scans.logcumsumexp:
        add = _complex_log_add if dtype in dtypes.COMPLEXES else log_add
        return ScanRule(lambda a, b: (add(a[0], b[0]),))
    if dtype in dtypes.INTEGERS:
        return ScanRule(lambda a, b: (a[0] * b[0],))
    # The product of a block may overflow where no running product does, so its exponent is tracked separately.
    return ScanRule(lambda a, b: _normalize(a[0] * b[0], a[1] + b[1]), _normalize, lambda state: _ldexp(*state))


def _extreme(is_min: bool, dtype: DType, earlier: State, later: State) -> State:
    """Choose between two (value, index) pairs. The later wins a tie. Floats come as bits, to stay exact."""
    old, new = (_rank(x[0], dtype, is_min) if dtype in dtypes.FLOATS else x[0] for x in (earlier, later))
    return select_state(new <= old if is_min else new >= old, later, earlier)


def _rank(raw: Native, dtype: DType, is_min: bool) -> Native:
    """Map a float's bits to an integer that sorts as the float does. Both zeros tie, and any NaN beats every number."""
    largest, fraction = (1 << 8 * dtype.itemsize - 1) - 1, dtypes.finfo(dtype).nmant
    magnitude, infinity = raw & largest, largest >> fraction << fraction
    return jnp.where(magnitude > infinity, -largest if is_min else largest, jnp.where(raw < 0, -magnitude, magnitude))


def _normalize(x: Native, exponent: Native = 0) -> State:
    """Split `x` into a fraction and a power of two, and add that power to `exponent`."""
    magnitude = jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)) if x.dtype in dtypes.COMPLEXES else x
    biased = bits(magnitude, "i") >> 52 & 0x7FF
    shift = jnp.where((biased == 0) | (biased == 0x7FF), 0, biased - 1023)
    return _ldexp(x, -shift), exponent + shift


def _ldexp(x: Native, exponent: Native) -> Native:
    """Compute `x * 2**exponent` in two steps, because the power itself may be out of range."""
    if x.dtype in dtypes.COMPLEXES:
        return lax.complex(_ldexp(x.real, exponent), _ldexp(x.imag, exponent))
    exponent = jnp.clip(exponent, -2044, 2044)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x = x * lax.bitcast_convert_type(part + 1023 << 52, dtypes.float64)
    return x


def _complex_log_add(a: Native, b: Native) -> Native:
    low, high = select_state(a.real <= b.real, (a, b), (b, a))
    difference, angle = jnp.where(low.real == high.real, 0, low.real - high.real), low.imag - high.imag
    re, im = jnp.exp(difference) * jnp.cos(angle), jnp.exp(difference) * jnp.sin(angle)
    # The real part of log(1 + ratio): log1p keeps a small ratio, and hypot a sum that nearly cancels.
    magnitude = jnp.where(difference < -1, 0.5 * log1p(re * (2 + re) + im * im), jnp.log(jnp.hypot(1 + re, im)))
    total = jnp.where(low.real == -math.inf, high, high + lax.complex(magnitude, jnp.arctan2(im, 1 + re)))
    return jnp.where(jnp.isnan(a) | jnp.isnan(b), complex(math.nan, math.nan), total)
