"""The memory that an op takes on a GPU beyond what it takes in NumPy, from shapes alone."""

import math
from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.errors import OutOfRangeError
from tensord.spec.ops import elementwise, indexing, linalg, products, reductions
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import broadcast, wrap_axes
from tensord.spec.tensor import TensorType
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
        stack = broadcast(operands[0].shape[:-2], operands[1].shape[:-2])
        return 2 * math.prod((*stack, *operands[0].shape[-2:])) * dtypes.compute_dtype(result.dtype).itemsize
    if op.function is products.matmul and max([x.ndim for x in operands]) > 2:  # then operands must be contiguous
        return sum([x.nbytes for x in operands if x.meta.is_contiguous is not True])
    if op.function is reductions.sum and dtypes.is_inexact(result.dtype):  # a tree's first level, and its result
        x = operands[0]
        longest = max([x.shape[dim] for dim in wrap_axes(arguments["axis"], x.ndim)], default=1)
        return 2 * dtypes.to_double(result.dtype).itemsize * (x.size // min(max(longest, 1), FAN_IN) + result.size)
    return result.size * {"sort": 24, "argsort": 24, "arange": 8}.get(op.name, 0)


def _positions(op: Op, indices: Sequence[Tensor]) -> int:
    """CuPy broadcasts the indices into one array of positions, and numbers a mask's elements to read through it."""
    masked = max([x.size for x in indices if x.dtype == dtypes.bool_], default=0)
    shapes = [x.shape for x in indices if x.dtype != dtypes.bool_]
    if not shapes:
        return 8 * masked * (op.function is indexing.getitem)
    *outer, last = broadcast((1,), *shapes, error=OutOfRangeError)
    return 16 * math.prod(outer) * max(last, masked)
