"""A carry as callers hold it, folded to [outer, 3, inner], and as the loops hold it."""

import numpy as np

from tensord.spec.dtypes import Array
from tensord_service.backends.cpu.scan_kernels import Carry, ScanKernel
from tensord_service.kernels.scan_lines import from_carry, to_carry


def unpack(packed: Array, kernel: ScanKernel, n: int, reverse: bool) -> Carry:
    """For a scan of `n` more rows."""
    index, offset = (packed[:, row].real.astype(np.int64) for row in (1, 2))
    at = np.where(offset == 0, -1, index + n if reverse else index)
    return Carry(from_carry(packed[:, 0], kernel.wide), at, np.zeros_like(offset) if reverse else offset)


def advance(packed: Array, final: Carry, kernel: ScanKernel, n: int) -> None:
    """Move `packed` on to where a scan of `n` rows has ended."""
    packed[:, 0] = to_carry(final.state, packed.dtype)
    packed[:, 1] = final.at if kernel.indexed else 0
    packed[:, 2] = packed[:, 2].real.astype(np.int64) + n
