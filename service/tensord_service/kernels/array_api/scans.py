"""The five scans. A tensor is folded to [outer, n, inner], and a carry's accumulator is put before each line."""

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
    carry: Native,
) -> tuple[Native, ...]:  # fmt: skip
    xp, shape, dim, dtype = ns.xp, result.shape or (1,), wrap_dim(dim, result.shape), result.dtype
    outer, n, inner = folded = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    is_indexed, is_resumed = Tag.SELECTS_INDEX in op.tags, not isinstance(carry, bool)

    def fold(array: Native) -> Native:
        return xp.flip(xp.reshape(array, folded), axis=1) if reverse else xp.reshape(array, folded)

    def unfold(array: Native) -> Native:
        return xp.reshape(xp.flip(array, axis=1) if reverse else array, result.shape)

    if is_resumed:
        accumulator, index, offset = _unpacked(ns, op.name, xp.reshape(carry, (outer, CARRY_SIZE, inner)))
    if not result.size:
        left = (
            carry if is_resumed else ns.zeros(with_size(shape, dim, CARRY_SIZE), carry_dtype(dtype)) if carry else None
        )
        empty = [ns.zeros(result.shape, own) for own in (dtype, dtypes.int64)[: 1 + is_indexed]]
        return (*empty, left) if carry is not False else tuple(empty)

    if tracing.is_active():
        tracing.annotate(op, casts=cast_entries([("x", ns.dtype_of(x), dtype)]))
    line = fold(_rounded(ns, x, dtype))
    starts = None if reset is None else fold(xp.broadcast_to(reset, result.shape))
    if not is_indexed:
        line = ns.cast(line, carry_dtype(dtype) if dtypes.is_inexact(dtype) else dtypes.int64)
    if is_resumed:
        if starts is not None or xp.any(offset == 0):
            starts = ns.zeros(folded, dtypes.bool_) if starts is None else starts
            starts = starts | ((offset == 0) & xp.reshape(ns.arange(n) == 0, (1, n, 1)))
            starts = xp.concat([starts[:, :1, :], starts], axis=1)
        line = xp.concat([_recast(ns, accumulator, ns.dtype_of(line)), line], axis=1)

    if is_indexed:
        rows = scan_rules.extreme_rows(ns, line, starts, is_least=op.function is cummin)
        values = _elements(ns, line, rows)
        if not is_resumed:
            indices = n - 1 - rows if reverse else rows
        else:
            indices = xp.where(rows == 0, index + n * reverse, n - rows if reverse else offset + (rows - 1))
        results = [values, indices]
    else:
        results = [scan_rules.FOLDS[op.name](ns, line, starts)]
    results = [found[:, 1:, :] for found in results] if is_resumed else results
    unfolded = [unfold(_rounded(ns, results[0], dtype)), *map(unfold, results[1:])]
    if carry is False:
        return tuple(unfolded)

    zeros = ns.zeros((outer, 1, inner), dtypes.int64)
    ends = results[0][:, -1:, :], results[1][:, -1:, :] if is_indexed else zeros, (offset if is_resumed else zeros) + n
    packed = xp.concat([_recast(ns, end, carry_dtype(dtype)) for end in ends], axis=1)
    return (*unfolded, xp.reshape(packed, with_size(shape, dim, CARRY_SIZE)))


def _elements(ns: Namespace, x: Native, rows: Native) -> Native:
    """Not by `take_along_axis`, in which PyTorch changes the bits of a half-precision NaN."""
    xp, (outer, n, inner) = ns.xp, x.shape
    firsts = xp.reshape(ns.arange(outer) * (n * inner), (outer, 1, 1)) + ns.arange(inner)
    return xp.reshape(xp.take(ns.flat(x), ns.flat(rows * inner + firsts)), x.shape)


def _rounded(ns: Namespace, x: Native, dtype: DType) -> Native:
    """A scan rounds to half precision through float32."""
    return x if ns.dtype_of(x) == dtype else ns.cast(ns.cast(x, dtypes.compute_dtype(dtype)), dtype)


def _recast(ns: Namespace, x: Native, dtype: DType) -> Native:
    """To or from a carry's dtype. Only the host can keep a NaN's bits on that way."""
    own = ns.dtype_of(x)
    if own != dtype and own in dtypes.FLOATS and ns.xp.any(ns.xp.isnan(x)):
        return ns.from_host((from_carry if own == dtypes.float64 else to_carry)(ns.to_host(x), dtype))
    return _rounded(ns, x, dtype)


def _unpacked(ns: Namespace, op: str, carry: Native) -> tuple[Native, Native, Native]:
    xp, counts, dtype = ns.xp, carry[:, 1:, :], ns.dtype_of(carry)
    real = xp.real(counts) if dtype in dtypes.COMPLEXES else counts
    whole = ns.cast(real, dtypes.int64)
    is_count = (whole >= 0) & (whole < COUNT_LIMIT)
    if not xp.all(is_count & (ns.cast(whole, dtype) == counts) if dtypes.is_inexact(dtype) else is_count):
        check_carry(op, ns.to_host(carry), 1)
    return carry[:, :1, :], whole[:, :1, :], whole[:, 1:, :]


FUNCTIONS: dict[str, Function] = {op.name: partial(_scan, op) for op in BACKEND_OPS if Tag.SCAN in op.tags}
