"""Estimate from shapes how much more temporary memory an op takes on a GPU than it takes in NumPy."""

import math
from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.errors import OutOfRangeError
from tensord.spec.ops import elementwise, indexing, linalg, products, reductions
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import broadcast, wrap_axes
from tensord.spec.tensor import TensorType
from tensord_service.backends.cuda.namespace import is_too_large_for_matmul
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.accumulation import FAN_IN
from tensord_service.kernels.overrides.elementwise import scratch_per_element


def extra_bytes(op: Op, arguments: Arguments, operands: Sequence[Tensor], result: TensorType) -> int:
    if isinstance(op.rule, elementwise.Elementwise):  # the CPU works in blocks, and a GPU on all at once
        return result.size * scratch_per_element(op, arguments)
    if op.function is elementwise.where:
        return result.nbytes * sum([x.dtype != result.dtype for x in operands[1:]])
    if op.function in (indexing.getitem, indexing.setitem):
        return _positions(op, [entry for entry in arguments["key"] if isinstance(entry, Tensor)])
    if op.function is linalg.solve and operands[0].ndim > 2:  # it copies a matrix to wherever it broadcasts
        batch = broadcast(operands[0].shape[:-2], operands[1].shape[:-2])
        return 2 * math.prod((*batch, *operands[0].shape[-2:])) * dtypes.compute_dtype(result.dtype).itemsize
    if op.function is products.matmul:
        return _matmul_copies(operands[0], operands[1], result)
    if op.function is reductions.sum and dtypes.is_inexact(result.dtype):  # a tree's first level, and its result
        x = operands[0]
        longest = max([x.shape[dim] for dim in wrap_axes(arguments["axis"], x.ndim)], default=1)
        return 2 * dtypes.to_double(result.dtype).itemsize * (x.size // min(max(longest, 1), FAN_IN) + result.size)
    return result.size * {"sort": 24, "argsort": 24, "arange": 8}.get(op.name, 0)


def _matmul_copies(a: Tensor, b: Tensor, result: TensorType) -> int:
    """Return the bytes of the copies that a product makes of its operands, and of its result if it is split."""
    if is_too_large_for_matmul(math.prod(a.shape[-2:-1]), a.shape[-1], b.shape[-1] if b.ndim > 1 else 1, result.dtype):
        return (a.size + b.size + 2 * result.size) * result.dtype.itemsize
    if result.dtype in dtypes.HALVES:  # tensor cores need each matrix of a broadcast batch, unless there is only one
        count = math.prod(broadcast(a.shape[:-2], b.shape[:-2]))
        return sum([2 * count * math.prod(x.shape[-2:]) for x in (a, b) if 1 < math.prod(x.shape[:-2]) < count])
    needs_contiguous = max(a.ndim, b.ndim) > 2 or not dtypes.is_inexact(result.dtype)
    return sum([x.nbytes for x in (a, b) if needs_contiguous and x.meta.is_contiguous is not True])


def _positions(op: Op, indices: Sequence[Tensor]) -> int:
    """Return the bytes of the one array of positions into which CuPy broadcasts the indices, or numbers a mask."""
    masked = max([x.size for x in indices if x.dtype == dtypes.bool_], default=0)
    shapes = [x.shape for x in indices if x.dtype != dtypes.bool_]
    if not shapes:
        return 8 * masked * (op.function is indexing.getitem)
    *outer, last = broadcast((1,), *shapes, error=OutOfRangeError)
    return 16 * math.prod(outer) * max(last, masked)
