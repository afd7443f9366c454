"""The kernel of the five scans.

The input is reshaped to [outer, n, inner] and scanned along n. To resume from a carry, its accumulator is inserted as
an extra first row.
"""

import math
from functools import partial
from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import BACKEND_OPS
from tensord.spec.ops.definition import Op, Tag
from tensord.spec.ops.scans import CARRY_SIZE, carry_dtype, cummin
from tensord.spec.sizes import with_size, wrap_dim
from tensord.spec.tensor import TensorType
from tensord_service.dispatch import tracing
from tensord_service.kernels.array_api import scan_rules
from tensord_service.kernels.namespace import Function, Namespace, Native
from tensord_service.kernels.scan_lines import COUNT_LIMIT, cast_entries, check_carry, from_carry, to_carry


def _scan(
    op: Op, ns: Namespace, result: TensorType, x: Native, dim: int, reverse: bool, dtype: Any, reset: Native,
    by: None, carry: Native,
) -> tuple[Native, ...]:  # fmt: skip
    xp, shape, dim, dtype = ns.xp, result.shape or (1,), wrap_dim(dim, result.shape), result.dtype
    outer, n, inner = folded = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    is_indexed, is_resumed = Tag.SELECTS_INDEX in op.tags, not isinstance(carry, bool)

    def fold(array: Native) -> Native:
        return xp.flip(xp.reshape(array, folded), axis=1) if reverse else xp.reshape(array, folded)

    def unfold(array: Native) -> Native:
        return xp.reshape(xp.flip(array, axis=1) if reverse else array, result.shape)

    if is_resumed:
        accumulator, index, offset = _unpack_carry(ns, op.name, xp.reshape(carry, (outer, CARRY_SIZE, inner)))
    if not result.size:
        empty = [ns.zeros(result.shape, output_dtype) for output_dtype in (dtype, dtypes.int64)[: 1 + is_indexed]]
        if carry is not False:
            empty.append(carry if is_resumed else ns.zeros(with_size(shape, dim, CARRY_SIZE), carry_dtype(dtype)))
        return tuple(empty)

    if tracing.is_active():
        tracing.annotate(op, casts=cast_entries([("x", ns.dtype_of(x), dtype)]))
    line = fold(_round_to(ns, x, dtype))
    starts = None if reset is None else fold(xp.broadcast_to(reset, result.shape))
    if not is_indexed:
        line = ns.cast(line, carry_dtype(dtype) if dtypes.is_inexact(dtype) else dtypes.int64)
    if is_resumed:
        if starts is not None or xp.any(offset == 0):
            starts = ns.zeros(folded, dtypes.bool_) if starts is None else starts
            starts = starts | ((offset == 0) & xp.reshape(ns.arange(n) == 0, (1, n, 1)))
            starts = xp.concat([starts[:, :1, :], starts], axis=1)
        line = xp.concat([_cast_carry(ns, accumulator, ns.dtype_of(line)), line], axis=1)

    if is_indexed:
        rows = scan_rules.extreme_rows(ns, line, starts, is_min=op.function is cummin)
        values = _take_rows(ns, line, rows)
        if not is_resumed:
            indices = n - 1 - rows if reverse else rows
        else:
            indices = xp.where(rows == 0, index + n * reverse, n - rows if reverse else offset + (rows - 1))
        results = [values, indices]
    else:
        results = [scan_rules.FOLDS[op.name](ns, line, starts)]
    results = [output[:, 1:, :] for output in results] if is_resumed else results
    unfolded = [unfold(_round_to(ns, results[0], dtype)), *map(unfold, results[1:])]
    if carry is False:
        return tuple(unfolded)

    zeros = ns.zeros((outer, 1, inner), dtypes.int64)
    ends = results[0][:, -1:, :], results[1][:, -1:, :] if is_indexed else zeros, (offset if is_resumed else zeros) + n
    packed = xp.concat([_cast_carry(ns, end, carry_dtype(dtype)) for end in ends], axis=1)
    return (*unfolded, xp.reshape(packed, with_size(shape, dim, CARRY_SIZE)))


def _take_rows(ns: Namespace, x: Native, rows: Native) -> Native:
    """Gather along n. This avoids `take_along_axis`, in which PyTorch changes the bits of a half-precision NaN."""
    xp, (outer, n, inner) = ns.xp, x.shape
    firsts = xp.reshape(ns.arange(outer) * (n * inner), (outer, 1, 1)) + ns.arange(inner)
    return xp.reshape(xp.take(ns.flatten(x), ns.flatten(rows * inner + firsts)), x.shape)


def _round_to(ns: Namespace, x: Native, dtype: DType) -> Native:
    """Cast `x`, going through float32 on the way to half precision."""
    return x if ns.dtype_of(x) == dtype else ns.cast(ns.cast(x, dtypes.compute_dtype(dtype)), dtype)


def _cast_carry(ns: Namespace, x: Native, dtype: DType) -> Native:
    """Cast to or from a carry's dtype. An array with NaN is cast on the host, which keeps the NaN's bits."""
    source_dtype = ns.dtype_of(x)
    if source_dtype != dtype and source_dtype in dtypes.FLOATS and ns.xp.any(ns.xp.isnan(x)):
        return ns.from_host((from_carry if source_dtype == dtypes.float64 else to_carry)(ns.to_host(x), dtype))
    return _round_to(ns, x, dtype)


def _unpack_carry(ns: Namespace, op: str, carry: Native) -> tuple[Native, Native, Native]:
    """Check a carry, and split it into its accumulator, index and offset."""
    xp, counts, dtype = ns.xp, carry[:, 1:, :], ns.dtype_of(carry)
    real = xp.real(counts) if dtype in dtypes.COMPLEXES else counts
    integers = ns.cast(real, dtypes.int64)
    is_count = (integers >= 0) & (integers < COUNT_LIMIT)
    if not xp.all(is_count & (ns.cast(integers, dtype) == counts) if dtypes.is_inexact(dtype) else is_count):
        check_carry(op, ns.to_host(carry), 1)
    return carry[:, :1, :], integers[:, :1, :], integers[:, 1:, :]


FUNCTIONS: dict[str, Function] = {op.name: partial(_scan, op) for op in BACKEND_OPS if Tag.SCAN in op.tags}
