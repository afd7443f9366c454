"""Cut an array into boxes of bounded size, so that a copy or a cast needs no full-size temporary."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tensord.spec.sizes import Shape


class Box(NamedTuple):
    slices: tuple[slice, ...]  # one for every dim
    flat: slice  # the same elements, as a range in row-major order

    @property
    def size(self) -> int:
        return int(self.flat.stop - self.flat.start)


def boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """Cover a shape that has elements, in row-major order, with boxes of at most `limit` elements."""
    cut, whole = len(shape), 1
    while cut and whole * shape[cut - 1] <= limit:
        cut -= 1
        whole *= shape[cut]
    rest = (slice(None),) * (len(shape) - cut)
    if not cut:
        yield Box(rest, slice(0, whole))
        return
    size, start = shape[cut - 1], 0
    parts = -(-size // (limit // whole))
    step = -(-size // parts)  # parts of even size, so that threads finish together
    for leading in itertools.product(*map(range, shape[: cut - 1])):
        head = tuple(slice(i, i + 1) for i in leading)
        for begin in range(0, size, step):
            stop = start + min(step, size - begin) * whole
            yield Box((*head, slice(begin, begin + step), *rest), slice(start, stop))
            start = stop
