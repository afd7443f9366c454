"""The scan kernels: which one serves an op and a dtype, what it declares, and its entry."""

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

RULES = ("cummin", "cummax", "cumsum", "cumprod", "logcumsumexp")  # in the order of the constants in scan_loops

# Numba has no half precision. cummin and cummax compare its bits, so that each element comes out as it went in.
_INFINITY_BITS = {dtypes.float16: 0x7C00, dtypes.bfloat16: 0x7F80}


class Carry(NamedTuple):
    """Where the scan of some columns stands, or with `base` of some lines: see `scan_loops`."""

    state: Array
    at: Array
    base: Array | None = None


class ScanKernel:
    """One op on one dtype. Its loops are compiled when first used."""

    def __init__(self, op: str, dtype: DType) -> None:
        self.op, self.dtype = op, dtype
        self.indexed = Tag.SELECTS_INDEX in OPS[op].tags
        self.arguments = (dtype,)
        self.results = (dtype, dtypes.int64) if self.indexed else (dtype,)
        self.wide = dtype if self.indexed else dtypes.to_double(dtype)
        if self.indexed:
            self._stored = {dtypes.bool_: dtypes.uint8, **dict.fromkeys(dtypes.HALVES, dtypes.int16)}.get(dtype, dtype)
        else:  # unsigned arithmetic wraps, where signed overflow is undefined
            self._stored = dtypes.uint64 if dtype in dtypes.INTEGERS else dtype
        self._stored_wide = self._stored if self.wide == dtype else self.wide
        # Floating sums and products run strictly in order, so that their bits do not depend on the number of cores.
        real_logarithm = OPS[op].function is logcumsumexp and dtype in dtypes.FLOATS
        self.can_cut_lines = self.indexed or real_logarithm or dtype in dtypes.INTEGERS
        self._nowhere = np.empty((0, 0, 0), dtype), np.empty((0, 0, 0), np.int64)
        self._loops: dict[tuple[bool, bool, bool], Callable[..., None]] = {}

    def new_carry(self, *shape: int) -> Carry:
        return Carry(np.empty(shape, self.wide), np.empty(shape, np.int64))

    def __call__(
        self, x: Array, results: list[Array] | None, carry: Carry, first: int = 0, resume: bool = False,
        resets: Array | None = None, *, reverse: bool = False, stream: bool = False,
    ) -> None:  # fmt: skip
        """Scan a tile, as `scan_loops` describes it. With no `results`, only move the carry on."""
        outputs = self.results if results is None else [result.dtype for result in results]
        assert not needs_dynamic_casting(self, Operands((x.dtype,), outputs)), "the caller must cast first"
        values, indices = self._nowhere if results is None else (*results, self._nowhere[1])[:2]
        state, store = carry.state, results is not None
        is_line = x.shape[2] == 1 and x.strides[1] == x.itemsize and (not store or values.strides[1] == x.itemsize)
        if self._stored != self.dtype:
            x, values, state = x.view(self._stored), values.view(self._stored), state.view(self._stored)
        loop = self._loop(is_line, resets is not None, carry.base is not None)
        flags = None if resets is None else resets.view(np.uint8)
        loop(x, values, indices, flags, state, carry.at, carry.base, first, reverse, resume, store, stream)

    def _loop(self, is_line: bool, segmented: bool, based: bool) -> Callable[..., None]:
        key = is_line, segmented, based
        if key not in self._loops:
            from tensord_service.backends.cpu import (
                jit,  # Numba is slow to import
                scan_loops,  # Numba is slow to import
            )

            build = scan_loops.along if is_line else scan_loops.across
            infinity = _INFINITY_BITS.get(self.dtype, 0)
            options = "_segmented" * segmented + "_based" * based
            self._loops[key] = jit.compile_kernel(
                build(RULES.index(self.op), infinity, segmented, based),
                f"{self.op}_{(self.dtype if infinity else self._stored).name}_{build.__name__}{options}",
                scan_loops.signature(self._stored, self._stored_wide, segmented, based),
            )
        return self._loops[key]


_kernel = functools.cache(ScanKernel)


@functools.cache
def kernel_for(op: str, result: DType) -> ScanKernel:
    """Sums share the kernel of a wider dtype where a cast of its result is as good."""
    if Tag.SELECTS_INDEX not in OPS[op].tags:
        if result in dtypes.HALVES:
            result = dtypes.float32
        elif result in dtypes.INTEGERS and result != dtypes.uint64:
            result = dtypes.int64
    return _kernel(op, result)
