"""Helpers that the scans of every backend share.

A line is a 1-D slice of a tensor along the scanned dim. A carry holds each line's state at the end of a scan, so that a
later call can resume from it.
"""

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

COUNT_LIMIT = 1 << 53  # float64 represents every integer below this exactly.
# A cast can change the bits of a NaN of these dtypes, but cummin and cummax must return the exact element.
_FRACTION_BITS = {dtypes.float16: 10, dtypes.bfloat16: 7, dtypes.float32: 23}


class Lines(NamedTuple):
    """A tensor seen as lines, with its dims sorted into memory order. A 0-d tensor is one line of one element."""

    path: str  # The kind of layout, as the trace reports it.
    order: list[int]
    dim: int  # The scanned dim, as a position in `order`.
    folded: tuple[int, int, int]  # The shape as [outer, n, inner], to be scanned along n.


def lines_of(meta: ShapeMeta, dim: int) -> Lines:
    path, order = memory_order(meta)
    if not order:
        return Lines(path, [0], 0, (1, 1, 1))
    sizes, dim = [meta.sizes[d] for d in order], order.index(wrap_dim(dim, meta.sizes))
    return Lines(path, order, dim, (math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])))


def cast_entries(steps: Iterable[tuple[str, DType, DType]]) -> list[dict[str, str]]:
    """Describe casts for the trace. Each step is an operand's name, and its dtype before and after the cast."""
    return [{"operand": name, "from": NAMES[old], "to": NAMES[new]} for name, old, new in steps if old != new]


def check_carry(op: str, carry: Array, dim: int) -> None:
    """Raise an error unless the index and the offset of every line in a carry are valid counts."""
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


def to_carry(state: Array, dtype: DType) -> Array:
    """Widen a scan's state to the carry's dtype, keeping the sign and payload of each NaN."""
    with np.errstate(invalid="ignore"):
        wide = state.astype(dtype)
    if (fraction_bits := _FRACTION_BITS.get(state.dtype)) and (is_nan := np.isnan(wide)).any():
        bits = state[is_nan].view(f"u{state.itemsize}").astype(np.uint64)
        sign = bits >> (8 * state.itemsize - 1)
        wide.view(np.uint64)[is_nan] = sign << 63 | 0x7FF << 52 | bits << (64 - fraction_bits) >> 12
    return wide


def from_carry(wide: Array, dtype: DType) -> Array:
    """Undo `to_carry`."""
    with np.errstate(all="ignore"):
        state = (wide.astype(np.float32) if dtype in dtypes.HALVES else wide).astype(dtype)
    if (fraction_bits := _FRACTION_BITS.get(dtype)) and (is_nan := np.isnan(wide)).any():
        bits, sign, exponent_unit = wide[is_nan].view(np.uint64), 1 << (8 * dtype.itemsize - 1), 1 << fraction_bits
        fraction = bits << 12 >> (64 - fraction_bits)
        fraction[fraction == 0] = exponent_unit // 2  # A zero fraction would make it an infinity.
        state.view(f"u{dtype.itemsize}")[is_nan] = (bits >> 63) * sign | (sign - exponent_unit) | fraction
    return state
