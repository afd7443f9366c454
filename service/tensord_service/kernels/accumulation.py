"""Floating-point sums and matrix products whose error does not grow with their length.

Array libraries often add terms one after another, so a float32 total stops growing at 2**24 times the size of a term.
These functions use only the Array API standard, and serve every backend that has no tuned kernel.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.sizes import MAX_RANK, Shape
from tensord_service.kernels.namespace import Native

FAN_IN = 32  # The number of terms that one level of a tree sum adds.
# Tensor cores truncate their float32 sums. Up to this inner size, one lost unit for every 16 terms adds up to less than
# the rounding of float16.
MAX_TENSOR_CORE_TERMS = 1 << 16
_MIN_BLOCK_SIZE = 256
# A BLAS is accurate enough up to these inner sizes, and splitting would only slow it down.
_MAX_UNSPLIT_DOT, _MAX_UNSPLIT_PRODUCT = 1024, 8192


def accurate_sum(xp: Any, x: Native, axes: Sequence[int], accumulator: Any) -> Native:
    """Sum `x` over `axes`, which are kept with size 1, in a tree and in the library's dtype `accumulator`."""
    if not axes:
        return xp.astype(x, accumulator)
    for axis in sorted(axes, key=lambda axis: -x.shape[axis]):
        x = _tree_sum(xp, x, axis, accumulator)
    return x


def _tree_sum(xp: Any, x: Native, axis: int, accumulator: Any) -> Native:
    add = functools.partial(xp.sum, dtype=accumulator)
    length = x.shape[axis]
    if length <= FAN_IN or x.ndim == MAX_RANK or 0 in x.shape:
        return add(x, axis=axis, keepdims=True)

    groups, remainder = split(xp, x, axis, length // FAN_IN, FAN_IN)
    total = _tree_sum(xp, add(groups, axis=axis + 1), axis, accumulator)
    return total if remainder is None else total + add(remainder, axis=axis, keepdims=True)


def split(xp: Any, x: Native, axis: int, count: int, size: int) -> tuple[Native, Native | None]:
    """View the start of `axis` as the two dims (count, size), and also return what is left over, if anything is."""
    before, end = (slice(None),) * axis, count * size
    blocks = xp.reshape(x[(*before, slice(0, end), ...)], (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    return blocks, x[(*before, slice(end, x.shape[axis]), ...)] if end < x.shape[axis] else None


def scatter_accumulator(dtype: DType, terms: int) -> DType:
    """Return the dtype in which `scatter_add` accumulates, if an element of `dtype` gets at most `terms` terms."""
    return dtypes.compute_dtype(dtype) if terms <= FAN_IN else dtypes.to_double(dtype)


def is_dot_product(a: Shape, b: Shape) -> bool:
    """Whether a matrix product of these shapes multiplies single rows by single columns."""
    return a[-2:-1] in ((), (1,)) and (len(b) == 1 or b[-1] == 1)


def block_count(a: Shape, b: Shape, result: Shape) -> int:
    """Return the number of blocks into which `accurate_matmul` splits the inner dim of these shapes.

    The blocks' products together have at most an eighth as many elements as the operands.
    """
    inner = a[-1]
    max_unsplit = _MAX_UNSPLIT_DOT if is_dot_product(a, b) else _MAX_UNSPLIT_PRODUCT
    if inner <= max_unsplit or 0 in result or max(len(a), len(b)) == MAX_RANK:
        return 1
    max_count = (math.prod(a) + math.prod(b)) // (8 * math.prod(result))
    return max(min(inner // _MIN_BLOCK_SIZE, max_count), 1)


def accurate_matmul(xp: Any, a: Native, b: Native, shape: Shape) -> Native:
    """Return `a @ b` in the given shape. A long inner dim is split into blocks, whose products are added in a tree."""
    count = block_count(tuple(a.shape), tuple(b.shape), shape)
    if count == 1:
        return xp.reshape(xp.matmul(a, b), shape)

    a, b = a[None, :] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    size = -(-a.shape[-1] // count)
    count = a.shape[-1] // size
    left, left_over = split(xp, a, a.ndim - 1, count, size)
    right, right_over = split(xp, b, b.ndim - 2, count, size)

    products = xp.matmul(xp.moveaxis(left, -2, -3), right)
    total = _tree_sum(xp, products, products.ndim - 3, products.dtype)[..., 0, :, :]
    if left_over is not None:
        total = total + xp.matmul(left_over, right_over)
    return xp.reshape(total, shape)
