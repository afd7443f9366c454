"""What the scans of every backend share: a tensor seen as lines, the trace's casts, and the check of a carry."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.sizes import wrap_dim
from tensord_service.shapes.meta import ShapeMeta
from tensord_service.shapes.traversal import memory_order

COUNT_LIMIT = 1 << 53  # float64 holds every count below this


class Lines(NamedTuple):
    """A tensor's dims in the order of its memory, which its results keep. A 0-d tensor is a line of one element."""

    path: str
    order: list[int]
    dim: int  # counted in that order
    folded: tuple[int, int, int]  # [outer, n, inner], to be scanned along n


def lines_of(meta: ShapeMeta, dim: int) -> Lines:
    path, order = memory_order(meta)
    if not order:
        return Lines(path, [0], 0, (1, 1, 1))
    sizes, dim = [meta.sizes[d] for d in order], order.index(wrap_dim(dim, meta.sizes))
    return Lines(path, order, dim, (math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])))


def cast_entries(steps: Iterable[tuple[str, DType, DType]]) -> list[dict[str, str]]:
    """For the trace. A step is an operand's name, and its dtype before and after."""
    return [{"operand": name, "from": NAMES[old], "to": NAMES[new]} for name, old, new in steps if old != new]


def check_carry(op: str, carry: Array, dim: int) -> None:
    for row, name in ((1, "index"), (2, "offset")):
        counts = carry.take(row, dim).reshape(-1)
        real = counts.real
        with np.errstate(invalid="ignore"):
            is_count = (real >= 0) & (real < COUNT_LIMIT) & (counts == np.floor(real))
        if not is_count.all():
            raise InvalidArgumentError(
                f"{op}: the carry has the {name} {counts[is_count.argmin()]}, which is no whole number from 0 to "
                "2^53 - 1; pass a carry as an earlier scan gave it, or zeros"
            )
