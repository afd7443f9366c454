"""Converts a scan's carry between the caller's form, reshaped to [outer, 3, inner], and the form that the loops use."""

import numpy as np

from tensord.spec.dtypes import Array
from tensord_service.backends.cpu.scan_kernels import Carry, ScanKernel
from tensord_service.kernels.scan_lines import from_carry, to_carry


def unpack(packed: Array, kernel: ScanKernel, n: int, reverse: bool) -> Carry:
    """Convert a caller's carry for a scan of `n` more rows."""
    index, offset = (packed[:, row].real.astype(np.int64) for row in (1, 2))
    index = np.where(offset == 0, -1, index + n if reverse else index)
    return Carry(from_carry(packed[:, 0], kernel.accumulator), index, np.zeros_like(offset) if reverse else offset)


def advance(packed: Array, final: Carry, kernel: ScanKernel, n: int) -> None:
    """Update the caller's carry in place, from the final state of a scan of `n` rows."""
    packed[:, 0] = to_carry(final.state, packed.dtype)
    packed[:, 1] = final.extreme_index if kernel.has_indices else 0
    packed[:, 2] = packed[:, 2].real.astype(np.int64) + n
