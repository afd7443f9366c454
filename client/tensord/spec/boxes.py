"""Split an array into rectangular blocks of bounded size, so that a copy or a cast needs no full-size temporary."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tensord.spec.sizes import Shape


class Box(NamedTuple):
    """A rectangular block of an array whose elements are consecutive in row-major order."""

    slices: tuple[slice, ...]  # one for every dim
    flat: slice  # the same elements, as a range in row-major order

    @property
    def size(self) -> int:
        return int(self.flat.stop - self.flat.start)


def boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """Yield boxes of at most `limit` elements that cover a non-empty shape, in row-major order."""
    # Every box takes in full as many trailing dims as fit. The dim before those is split.
    first_whole_dim, inner_size = len(shape), 1
    while first_whole_dim and inner_size * shape[first_whole_dim - 1] <= limit:
        first_whole_dim -= 1
        inner_size *= shape[first_whole_dim]
    inner_slices = (slice(None),) * (len(shape) - first_whole_dim)
    if not first_whole_dim:
        yield Box(inner_slices, slice(0, inner_size))
        return
    size, start = shape[first_whole_dim - 1], 0
    parts = -(-size // (limit // inner_size))
    step = -(-size // parts)  # parts of even size, so that threads finish together
    for leading in itertools.product(*map(range, shape[: first_whole_dim - 1])):
        outer_slices = tuple(slice(i, i + 1) for i in leading)
        for begin in range(0, size, step):
            stop = start + min(step, size - begin) * inner_size
            yield Box((*outer_slices, slice(begin, begin + step), *inner_slices), slice(start, stop))
            start = stop
