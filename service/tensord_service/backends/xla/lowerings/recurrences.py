"""The lowering of `linear_recurrence`. The Array API kernel unrolls its rounds, which would be slow to compile."""

from jax import numpy as jnp

from tensord_service.backends.xla.lowerings.associative import State, associative_scan, segmented
from tensord_service.backends.xla.lowerings.base import JAX, Lowering, Result
from tensord_service.kernels.array_api.recurrences import compose, to_state
from tensord_service.kernels.namespace import Native


def _compose(earlier: State, later: State) -> State:
    return tuple(compose(JAX, list(earlier), list(later)))


def _linear_recurrence(result: Result, a: Native, b: Native, dim: int, reverse: bool, reset: Native) -> Native:
    step = -1 if reverse else 1

    def rows(x: Native) -> Native:
        return jnp.moveaxis(jnp.broadcast_to(x, result.shape), dim, 0)[::step]

    state = tuple(to_state(JAX, rows(a), rows(b)))
    if reset is None:
        state = associative_scan(_compose, state)
    else:
        state = associative_scan(segmented(_compose), (*state, rows(reset)))
    return jnp.moveaxis(state[2][::step], 0, dim)


LOWERINGS = {"linear_recurrence": Lowering(_linear_recurrence)}
