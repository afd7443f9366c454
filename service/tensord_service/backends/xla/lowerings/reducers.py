"""The five scans' reducers, and the states that they work on."""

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
from tensord_service.backends.xla.lowerings.associative import Reducer, State, either
from tensord_service.backends.xla.lowerings.casts import bits
from tensord_service.backends.xla.lowerings.functions import log1p, log_add
from tensord_service.backends.xla.lowerings.table import Native


class Rule(NamedTuple):
    """`enter` takes elements to states, and `leave` takes those back. The indices of extremes are added to that."""

    reducer: Reducer
    enter: Callable[[Native], State] = lambda x: (x,)
    leave: Callable[[State], Native] = lambda state: state[0]


def rule_for(op: Op, dtype: DType) -> Rule:
    if Tag.SELECTS_INDEX in op.tags:
        reducer = partial(_extreme, op.function is scans.cummin, dtype)
        if dtype not in dtypes.FLOATS:
            return Rule(reducer)
        return Rule(reducer, lambda x: (bits(x, "i"),), lambda state: lax.bitcast_convert_type(state[0], dtype))
    if op.function is scans.cumsum:
        return Rule(lambda a, b: (a[0] + b[0],))
    if op.function is scans.logcumsumexp:
        add = _complex_log_add if dtype in dtypes.COMPLEXES else log_add
        return Rule(lambda a, b: (add(a[0], b[0]),))
    if dtype in dtypes.INTEGERS:
        return Rule(lambda a, b: (a[0] * b[0],))
    # The product of a block may overflow where no running product does, so its exponent is kept apart.
    return Rule(lambda a, b: _normalized(a[0] * b[0], a[1] + b[1]), _normalized, lambda state: _scaled(*state))


def _extreme(is_least: bool, dtype: DType, earlier: State, later: State) -> State:
    """Of (value, index) pairs. The later wins a tie. A float comes as its bits, so that it goes out as it came in."""
    old, new = (_rank(x[0], dtype, is_least) if dtype in dtypes.FLOATS else x[0] for x in (earlier, later))
    return either(new <= old if is_least else new >= old, later, earlier)


def _rank(raw: Native, dtype: DType, is_least: bool) -> Native:
    """An integer in the floats' order. The zeros tie, and so do all NaNs, which beat any number."""
    largest, fraction = (1 << 8 * dtype.itemsize - 1) - 1, dtypes.finfo(dtype).nmant
    size, infinity = raw & largest, largest >> fraction << fraction
    return jnp.where(size > infinity, -largest if is_least else largest, jnp.where(raw < 0, -size, size))


def _normalized(x: Native, exponent: Native = 0) -> State:
    size = jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)) if x.dtype in dtypes.COMPLEXES else x
    biased = bits(size, "i") >> 52 & 0x7FF
    own = jnp.where((biased == 0) | (biased == 0x7FF), 0, biased - 1023)
    return _scaled(x, -own), exponent + own


def _scaled(x: Native, exponent: Native) -> Native:
    """`x * 2**exponent`, in two steps, since that power itself may be out of range."""
    if x.dtype in dtypes.COMPLEXES:
        return lax.complex(_scaled(x.real, exponent), _scaled(x.imag, exponent))
    exponent = jnp.clip(exponent, -2044, 2044)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x = x * lax.bitcast_convert_type(part + 1023 << 52, dtypes.float64)
    return x


def _complex_log_add(a: Native, b: Native) -> Native:
    low, high = either(a.real <= b.real, (a, b), (b, a))
    gap, turn = jnp.where(low.real == high.real, 0, low.real - high.real), low.imag - high.imag
    re, im = jnp.exp(gap) * jnp.cos(turn), jnp.exp(gap) * jnp.sin(turn)
    # The real part of log(1 + ratio): log1p keeps a small ratio, and hypot a sum that nearly cancels.
    size = jnp.where(gap < -1, 0.5 * log1p(re * (2 + re) + im * im), jnp.log(jnp.hypot(1 + re, im)))
    total = jnp.where(low.real == -math.inf, high, high + lax.complex(size, jnp.arctan2(im, 1 + re)))
    return jnp.where(jnp.isnan(a) | jnp.isnan(b), complex(math.nan, math.nan), total)
