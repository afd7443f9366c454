"""A carry as callers hold it, folded to [outer, 3, inner], and as the loops hold it."""

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord_service.backends.cpu.scan_kernels import Carry, ScanKernel

# A cast would change a NaN of these dtypes, and an extreme must come back as the very element that it was.
_FRACTION_BITS = {dtypes.float16: 10, dtypes.bfloat16: 7, dtypes.float32: 23}


def unpack(packed: Array, kernel: ScanKernel, n: int, reverse: bool) -> Carry:
    """For a scan of `n` more rows."""
    index, offset = (packed[:, row].real.astype(np.int64) for row in (1, 2))
    at = np.where(offset == 0, -1, index + n if reverse else index)
    return Carry(_narrowed(packed[:, 0], kernel.wide), at, np.zeros_like(offset) if reverse else offset)


def advance(packed: Array, final: Carry, kernel: ScanKernel, n: int) -> None:
    """Move `packed` on to where a scan of `n` rows has ended."""
    packed[:, 0] = _widened(final.state, packed.dtype)
    packed[:, 1] = final.at if kernel.indexed else 0
    packed[:, 2] = packed[:, 2].real.astype(np.int64) + n


def _widened(own: Array, dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        wide = own.astype(dtype)
    if (kept := _FRACTION_BITS.get(own.dtype)) and (is_nan := np.isnan(wide)).any():
        bits = own[is_nan].view(f"u{own.itemsize}").astype(np.uint64)
        sign = bits >> (8 * own.itemsize - 1)
        wide.view(np.uint64)[is_nan] = sign << 63 | 0x7FF << 52 | bits << (64 - kept) >> 12
    return wide


def _narrowed(wide: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        own = (wide.astype(np.float32) if dtype in dtypes.HALVES else wide).astype(dtype)
    if (kept := _FRACTION_BITS.get(dtype)) and (is_nan := np.isnan(wide)).any():
        bits, sign, lead = wide[is_nan].view(np.uint64), 1 << (8 * dtype.itemsize - 1), 1 << kept
        fraction = bits << 12 >> (64 - kept)
        fraction[fraction == 0] = lead // 2  # or it would be an infinity
        own.view(f"u{dtype.itemsize}")[is_nan] = (bits >> 63) * sign | (sign - lead) | fraction
    return own
