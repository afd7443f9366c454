"""A scan under any associative rule, from slices and joins. It takes linear work, in twice log2(n) rounds."""

from collections.abc import Callable
from typing import TypeAlias

from tensord_service.kernels.namespace import Namespace, Native

State: TypeAlias = list[Native]  # arrays of one shape, [outer, n, inner]
Rule: TypeAlias = Callable[[State, State], State]  # the earlier, then the later


def prefixes(ns: Namespace, rule: Rule, state: State, starts: Native = None) -> State:
    """The running combination along n. It begins afresh wherever `starts` is true."""
    if starts is None:
        return _scan(ns, rule, state)

    def segmented(earlier: State, later: State) -> State:
        joined = zip(later[1:], rule(earlier[1:], later[1:]), strict=True)
        return [earlier[0] | later[0], *[ns.xp.where(later[0], alone, both) for alone, both in joined]]

    return _scan(ns, segmented, [starts, *state])[1:]


def _rows(state: State, start: int, stop: int, step: int = 1) -> State:
    return [x[:, start:stop:step, :] for x in state]


def _scan(ns: Namespace, rule: Rule, state: State) -> State:
    """The scan of the pairs gives the odd rows, and each of those the even row after it."""
    xp, (outer, n, inner) = ns.xp, state[0].shape
    if n < 2:
        return state
    half = n // 2
    odd, even = _scan(ns, rule, rule(_rows(state, 0, n - 1, 2), _rows(state, 1, n, 2))), _rows(state, 0, 1)
    if n > 2:
        rest = rule(_rows(odd, 0, (n - 1) // 2), _rows(state, 2, n, 2))
        even = [xp.concat(parts, axis=1) for parts in zip(even, rest, strict=True)]
    merged = []
    for a, b in zip(even, odd, strict=True):
        pairs = xp.reshape(xp.stack([a[:, :half, :], b], axis=2), (outer, 2 * half, inner))
        merged.append(xp.concat([pairs, a[:, half:, :]], axis=1) if n % 2 else pairs)
    return merged
