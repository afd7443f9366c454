"""The kernel of `linear_recurrence`. Two steps of the recurrence compose to one, so it is a prefix scan."""

import math
from functools import partial

from tensord.spec import dtypes
from tensord.spec.sizes import wrap_dim
from tensord.spec.tensor import TensorType
from tensord_service.kernels.array_api.prefixes import State, prefixes
from tensord_service.kernels.namespace import Function, Namespace, Native


def to_state(ns: Namespace, a: Native, b: Native) -> State:
    """Return each step as the fraction and the exponent of its factor, and its term, in the widest precision.

    The product of many factors can overflow or underflow where no result does, so its exponent is tracked separately.
    """
    dtype = dtypes.to_double(ns.dtype_of(b))
    dtype = dtype if dtype in ns.dtypes else dtypes.compute_dtype(ns.dtype_of(b))
    return [*_normalized(ns, ns.cast(a, dtype), 0.0), ns.cast(b, dtype)]


def compose(ns: Namespace, earlier: State, later: State) -> State:
    """Return the one step that equals these two in turn."""
    term = _scaled(ns, later[0] * earlier[2], later[1]) + later[2]
    return [*_normalized(ns, earlier[0] * later[0], earlier[1] + later[1]), term]


def _normalized(ns: Namespace, fraction: Native, exponent: Native) -> State:
    """Bring the fraction's magnitude to between 1/2 and 1, so that multiplying a term by it cannot overflow."""
    shift = ns.xp.ceil(ns.xp.log2(ns.xp.abs(fraction)))
    shift = ns.xp.where(ns.xp.isfinite(shift), shift, 0.0)
    return [_scaled(ns, fraction, -shift), exponent + shift]


def _scaled(ns: Namespace, x: Native, exponent: Native) -> Native:
    """Compute `x * 2**exponent` in two steps, each by a normal number, so that 0 and infinity stay what they are."""
    limit = -2.0 * dtypes.finfo(ns.dtype_of(exponent)).minexp
    exponent = ns.xp.clip(exponent, -limit, limit)
    half = ns.xp.floor(exponent / 2)
    return x * 2.0**half * 2.0 ** (exponent - half)


def _linear_recurrence(
    ns: Namespace, result: TensorType, a: Native, b: Native, dim: int, reverse: bool, reset: Native
) -> Native:
    if not result.size:
        return ns.zeros(result.shape, result.dtype)
    xp, shape, dim = ns.xp, result.shape, wrap_dim(dim, result.shape)

    def oriented(x: Native) -> Native:
        return xp.flip(x, axis=1) if reverse else x

    def fold(x: Native) -> Native:
        folded = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
        return oriented(xp.reshape(xp.broadcast_to(x, shape), folded))

    starts = None if reset is None else fold(reset)
    terms = prefixes(ns, partial(compose, ns), to_state(ns, fold(a), fold(b)), starts)[2]
    return xp.reshape(oriented(terms), shape)


FUNCTIONS: dict[str, Function] = {"linear_recurrence": _linear_recurrence}
