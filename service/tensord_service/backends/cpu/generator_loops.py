"""The Numba loop of `philox`. Blocks are independent, so LLVM computes several at once in SIMD registers."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops.generators import BLOCK_BYTES, KEY_INCREMENTS, MULTIPLIERS, ROUNDS

_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
_MULTIPLIER_0, _MULTIPLIER_1 = map(np.uint64, MULTIPLIERS)
_INCREMENT_0, _INCREMENT_1 = map(np.uint64, KEY_INCREMENTS)


def signature(dtype: DType) -> tuple[Any, ...]:
    return numba.from_dtype(dtype)[::1], numba.uint64, numba.uint64, numba.uint64


def fill(dtype: DType) -> Callable[..., None]:
    """Return the loop that fills `out`, a whole number of blocks, starting with the block numbered `first`."""
    is_single, is_double, width = dtype == dtypes.float32, dtype == dtypes.float64, BLOCK_BYTES // dtype.itemsize

    def loop(out: Array, seed: Any, stream: Any, first: Any) -> None:
        for i in range(out.shape[0] // width):
            block = first + np.uint64(i)
            a, b, c, d = block & _LOW, block >> _HALF, stream & _LOW, np.uint64(0)
            key_0, key_1 = seed & _LOW, seed >> _HALF
            for _ in range(ROUNDS):
                left, right = (a & _LOW) * _MULTIPLIER_0, (c & _LOW) * _MULTIPLIER_1
                a, b, c, d = (right >> _HALF) ^ b ^ key_0, right, (left >> _HALF) ^ d ^ key_1, left
                key_0, key_1 = key_0 + _INCREMENT_0, key_1 + _INCREMENT_1
            a, b, c, d = a & _LOW, b & _LOW, c & _LOW, d & _LOW

            if is_single:
                out[4 * i] = np.float32(np.int32(a >> np.uint64(8))) * np.float32(2.0**-24)
                out[4 * i + 1] = np.float32(np.int32(b >> np.uint64(8))) * np.float32(2.0**-24)
                out[4 * i + 2] = np.float32(np.int32(c >> np.uint64(8))) * np.float32(2.0**-24)
                out[4 * i + 3] = np.float32(np.int32(d >> np.uint64(8))) * np.float32(2.0**-24)
            elif is_double:
                out[2 * i] = np.int64((b << _HALF | a) >> np.uint64(11)) * 2.0**-53
                out[2 * i + 1] = np.int64((d << _HALF | c) >> np.uint64(11)) * 2.0**-53
            else:
                out[2 * i] = np.int64(b << _HALF | a)
                out[2 * i + 1] = np.int64(d << _HALF | c)

    return loop
