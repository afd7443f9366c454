"""Chooses the scan kernel for an op and a dtype, and compiles and calls its loops."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Tag
from tensord.spec.ops.scans import logcumsumexp
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting

# These are in the order of the constants in `scan_loops`.
RULES = ("cummin", "cummax", "cumsum", "cumprod", "logcumsumexp")

# Numba has no half precision. cummin and cummax compare its bits, so that each element comes out as it went in.
_INFINITY_BITS = {dtypes.float16: 0x7C00, dtypes.bfloat16: 0x7F80}


class Carry(NamedTuple):
    """The state of a scan for some columns, or for some whole lines if it has a `base`. See `scan_loops`."""

    state: Array
    extreme_index: Array
    base: Array | None = None


class ScanKernel:
    """The kernel of one scan op for one dtype. Its loops are compiled on first use."""

    def __init__(self, op: str, dtype: DType) -> None:
        self.op, self.dtype = op, dtype
        self.has_indices = Tag.SELECTS_INDEX in OPS[op].tags
        self.arguments = (dtype,)
        self.results = (dtype, dtypes.int64) if self.has_indices else (dtype,)
        self.accumulator = dtype if self.has_indices else dtypes.to_double(dtype)
        if self.has_indices:
            as_integers = {dtypes.bool_: dtypes.uint8, **dict.fromkeys(dtypes.HALVES, dtypes.int16)}
            self._loop_dtype = as_integers.get(dtype, dtype)
        else:  # Unsigned arithmetic wraps around, whereas signed overflow is undefined.
            self._loop_dtype = dtypes.uint64 if dtype in dtypes.INTEGERS else dtype
        self._loop_accumulator = self._loop_dtype if self.accumulator == dtype else self.accumulator
        # Floating sums and products run strictly in order, so that their bits do not depend on the number of cores.
        is_real_logsumexp = OPS[op].function is logcumsumexp and dtype in dtypes.FLOATS
        self.can_split_lines = self.has_indices or is_real_logsumexp or dtype in dtypes.INTEGERS
        self._no_results = np.empty((0, 0, 0), dtype), np.empty((0, 0, 0), np.int64)
        self._loops: dict[tuple[bool, bool, bool], Callable[..., None]] = {}

    def new_carry(self, *shape: int) -> Carry:
        return Carry(np.empty(shape, self.accumulator), np.empty(shape, np.int64))

    def __call__(
        self, x: Array, results: list[Array] | None, carry: Carry, first: int = 0, resume: bool = False,
        resets: Array | None = None, *, reverse: bool = False, stream: bool = False,
    ) -> None:  # fmt: skip
        """Scan a tile, as `scan_loops` describes. Without `results`, only update the carry."""
        outputs = self.results if results is None else [result.dtype for result in results]
        assert not needs_dynamic_casting(self, Operands((x.dtype,), outputs)), "the caller must cast first"
        values, indices = self._no_results if results is None else (*results, self._no_results[1])[:2]
        state, store = carry.state, results is not None
        is_line = x.shape[2] == 1 and x.strides[1] == x.itemsize and (not store or values.strides[1] == x.itemsize)
        if self._loop_dtype != self.dtype:
            x, values, state = x.view(self._loop_dtype), values.view(self._loop_dtype), state.view(self._loop_dtype)
        loop = self._loop(is_line, resets is not None, carry.base is not None)
        flags = None if resets is None else resets.view(np.uint8)
        loop(x, values, indices, flags, state, carry.extreme_index, carry.base, first, reverse, resume, store, stream)

    def _loop(self, is_line: bool, segmented: bool, has_bases: bool) -> Callable[..., None]:
        key = is_line, segmented, has_bases
        if key not in self._loops:
            from tensord_service.backends.cpu import jit, scan_loops  # Numba is slow to import.

            build = scan_loops.along if is_line else scan_loops.across
            infinity = _INFINITY_BITS.get(self.dtype, 0)
            options = "_segmented" * segmented + "_based" * has_bases
            self._loops[key] = jit.compile_kernel(
                build(RULES.index(self.op), infinity, segmented, has_bases),
                f"{self.op}_{(self.dtype if infinity else self._loop_dtype).name}_{build.__name__}{options}",
                scan_loops.signature(self._loop_dtype, self._loop_accumulator, segmented, has_bases),
            )
        return self._loops[key]


_kernel = functools.cache(ScanKernel)


@functools.cache
def kernel_for(op: str, result: DType) -> ScanKernel:
    """Return the kernel for a result dtype. Narrow dtypes share a wider kernel where a cast gives the same result."""
    if Tag.SELECTS_INDEX not in OPS[op].tags:
        if result in dtypes.HALVES:
            result = dtypes.float32
        elif result in dtypes.INTEGERS and result != dtypes.uint64:
            result = dtypes.int64
    return _kernel(op, result)
