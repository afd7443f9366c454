"""What the scans of every backend share: a tensor seen as lines, the trace's casts, and a carry's check and casts."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.sizes import wrap_dim
from tensord_service.shapes.meta import ShapeMeta
from tensord_service.shapes.traversal import memory_order

COUNT_LIMIT = 1 << 53  # float64 holds every count below this
# A cast would change a NaN of these dtypes, and an extreme must come back as the very element that it was.
_FRACTION_BITS = {dtypes.float16: 10, dtypes.bfloat16: 7, dtypes.float32: 23}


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


def to_carry(own: Array, dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        wide = own.astype(dtype)
    if (kept := _FRACTION_BITS.get(own.dtype)) and (is_nan := np.isnan(wide)).any():
        bits = own[is_nan].view(f"u{own.itemsize}").astype(np.uint64)
        sign = bits >> (8 * own.itemsize - 1)
        wide.view(np.uint64)[is_nan] = sign << 63 | 0x7FF << 52 | bits << (64 - kept) >> 12
    return wide


def from_carry(wide: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        own = (wide.astype(np.float32) if dtype in dtypes.HALVES else wide).astype(dtype)
    if (kept := _FRACTION_BITS.get(dtype)) and (is_nan := np.isnan(wide)).any():
        bits, sign, lead = wide[is_nan].view(np.uint64), 1 << (8 * dtype.itemsize - 1), 1 << kept
        fraction = bits << 12 >> (64 - kept)
        fraction[fraction == 0] = lead // 2  # or it would be an infinity
        own.view(f"u{dtype.itemsize}")[is_nan] = (bits >> 63) * sign | (sign - lead) | fraction
    return own
