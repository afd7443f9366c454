"""A parallel prefix scan for any associative function, built from slices and concatenation.

It does linear work, in 2 * log2(n) rounds.
"""

from collections.abc import Callable
from typing import TypeAlias

from tensord_service.kernels.namespace import Namespace, Native

State: TypeAlias = list[Native]  # Arrays of one shape, [outer, n, inner].
Combine: TypeAlias = Callable[[State, State], State]  # It takes the earlier state, and then the later one.


def prefixes(ns: Namespace, combine: Combine, state: State, starts: Native = None) -> State:
    """Scan `state` along n with `combine`. The scan restarts wherever `starts` is true."""
    if starts is None:
        return _scan(ns, combine, state)

    def segmented(earlier: State, later: State) -> State:
        joined = zip(later[1:], combine(earlier[1:], later[1:]), strict=True)
        return [earlier[0] | later[0], *[ns.xp.where(later[0], alone, both) for alone, both in joined]]

    return _scan(ns, segmented, [starts, *state])[1:]


def _rows(state: State, start: int, stop: int, step: int = 1) -> State:
    return [x[:, start:stop:step, :] for x in state]


def _scan(ns: Namespace, combine: Combine, state: State) -> State:
    """Scan adjacent pairs to get the odd rows, and then compute each even row from the odd row before it."""
    xp, (outer, n, inner) = ns.xp, state[0].shape
    if n < 2:
        return state
    half = n // 2
    odd, even = _scan(ns, combine, combine(_rows(state, 0, n - 1, 2), _rows(state, 1, n, 2))), _rows(state, 0, 1)
    if n > 2:
        rest = combine(_rows(odd, 0, (n - 1) // 2), _rows(state, 2, n, 2))
        even = [xp.concat(parts, axis=1) for parts in zip(even, rest, strict=True)]
    merged = []
    for a, b in zip(even, odd, strict=True):
        pairs = xp.reshape(xp.stack([a[:, :half, :], b], axis=2), (outer, 2 * half, inner))
        merged.append(xp.concat([pairs, a[:, half:, :]], axis=1) if n % 2 else pairs)
    return merged
