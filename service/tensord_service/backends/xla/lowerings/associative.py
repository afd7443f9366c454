"""An associative scan that scans all blocks at once, scans their totals, and joins each block to the total before it.

The work is linear, as in `lax.associative_scan`. That function unrolls a level for each doubling of the length, and
takes several times as long to compile.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from jax import lax
from jax import numpy as jnp

from tensord_service.kernels.namespace import Native

State: TypeAlias = tuple[Native, ...]  # Arrays of one shape.
Reducer: TypeAlias = Callable[[State, State], State]  # It takes the earlier state, and then the later one.

LONGEST_BLOCK = 128


def associative_scan(reducer: Reducer, elements: State) -> State:
    """Scan along the first dim. The scan starts from the first element, so the reducer needs no identity."""
    n, *others = elements[0].shape
    if n <= LONGEST_BLOCK:
        return _sequential_scan(reducer, elements)[1]
    length = math.ceil(n ** (1 / math.ceil(math.log(n, LONGEST_BLOCK))))
    count = -(-n // length)
    padding = [(0, count * length - n), *[(0, 0)] * len(others)]
    blocks = [jnp.pad(x, padding).reshape(count, length, *others).swapaxes(0, 1) for x in elements]
    totals, within = _sequential_scan(reducer, tuple(blocks))
    before = [jnp.broadcast_to(jnp.roll(x, 1, 0), blocks[0].shape) for x in associative_scan(reducer, totals)]
    is_first = lax.broadcasted_iota("int64", blocks[0].shape, 1) == 0
    joined = select_state(is_first, within, reducer(tuple(before), within))
    return tuple([x.swapaxes(0, 1).reshape(count * length, *others)[:n] for x in joined])


def _sequential_scan(reducer: Reducer, elements: State) -> tuple[State, State]:
    """Scan one row at a time. Return the last state, and the states of all rows."""

    def step(state: State, row: tuple[Native, State]) -> tuple[State, State]:
        is_first, element = row
        state = select_state(is_first, element, reducer(state, element))
        return state, state

    rows = jnp.arange(len(elements[0])) == 0, elements
    scanned: tuple[State, State] = lax.scan(step, tuple([x[0] for x in elements]), rows)
    return scanned


def segmented(reducer: Reducer) -> Reducer:
    """Wrap a reducer for states that end in a flag. The scan restarts wherever the flag is set."""
    return lambda a, b: (*select_state(b[-1], b[:-1], reducer(a[:-1], b[:-1])), a[-1] | b[-1])


def select_state(condition: Native, a: State, b: State) -> State:
    return tuple([jnp.where(condition, one, other) for one, other in zip(a, b, strict=True)])
