"""`scatter_add` on the CPU's threads. One thread has a whole line and adds in order, so the result is repeatable."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.backends.cpu.arrays import PARALLEL_FROM, NumpyArrays
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.accumulation import scatter_accumulator
from tensord_service.kernels.overrides import indexing
from tensord_service.kernels.overrides.arrays import cast, write_result

COMPILED_FROM = 1 << 13  # elements of the index; fewer are not worth waiting for a compiler
WIDEST, NARROWEST = 2048, 64  # columns in a tile: their running sums stay in the cache, and threads share few lines


def scatter_add(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    [result] = op.infer(arguments)
    given = op.replace(arguments, arrays.unwrap)
    x, index, dim = given["x"], given["index"], given["dim"] % result.ndim
    if index.size < COMPILED_FROM:
        return (arrays.wrap(cast(indexing.FUNCTIONS[op.name](arrays, result, **given), x.dtype)),)

    working = dtypes.compute_dtype(x.dtype)
    src = _once(given["src"]) if isinstance(given["src"], np.ndarray) else given["src"]
    src = np.broadcast_to(arrays.cast(src, working), index.shape)
    if index.dtype != dtypes.int64:
        index = np.broadcast_to(indexing.checked_indices(_once(index), dim, x.shape[dim]), index.shape)
    lead = next((operand for operand in (index, src) if _once(operand).size == operand.size), None)
    order = sorted(range(x.ndim), key=lambda d: 0 if lead is None else -abs(lead.strides[d]))
    x, operands = x.transpose(order), (order.index(dim), index.transpose(order), src.transpose(order))

    # A run of equal positions is added in double precision anyway. So a wide copy of the result is needed only if the
    # index comes back to a position, which that of a scan never does.
    accumulator = scatter_accumulator(x.dtype, index.shape[dim])
    out, (is_out_of_range, descends) = _add(arrays, x, working, *operands, must_ascend=accumulator != working)
    if descends and not is_out_of_range:
        del out
        out, (is_out_of_range, _) = _add(arrays, x, accumulator, *operands, must_ascend=False)
    if is_out_of_range:
        indexing.checked_indices(_once(index), dim, result.shape[dim])  # raises
    return (arrays.wrap(cast(out, x.dtype).transpose(np.argsort(order))),)


def _once(x: Array) -> Array:
    """Without what a broadcast repeats."""
    return x[(*[slice(None if stride else 1) for stride in x.strides], ...)]


def _add(
    arrays: NumpyArrays, x: Array, dtype: DType, dim: int, index: Array, src: Array, *, must_ascend: bool
) -> tuple[Array, Array]:
    """Return the sums in `dtype`, and the loops' status. Folding copies an operand only if it cannot be a view."""
    out = arrays.empty(x.shape, dtype)
    arrays.map(lambda part, out: write_result(out, part, dtype), [x], x.shape, dtype, out)
    reached = out[tuple([slice(None if d == dim else size) for d, size in enumerate(index.shape)])]
    outer, n, inner = math.prod(index.shape[:dim]), index.shape[dim], math.prod(index.shape[dim + 1 :])
    folded = reached.reshape(outer, out.shape[dim], inner)
    operands = _stored(folded), index.reshape(outer, n, inner), _stored(src.reshape(outer, n, inner))
    sharing = arrays.threads.count if index.size >= PARALLEL_FROM else 1
    width = min(inner, WIDEST, max(NARROWEST, -(-inner * outer // sharing)))
    height = -(-PARALLEL_FROM // (n * width))
    loop, status = _loop(operands[0].dtype, operands[2].dtype, inner == 1), np.zeros(2, np.uint8)
    arrays.threads.run(
        functools.partial(loop, *[x[top : top + height, :, left : left + width] for x in operands], must_ascend, status)
        for top in range(0, outer, height)
        for left in range(0, inner, width)
    )
    if not np.may_share_memory(folded, out):
        reached[...] = folded.reshape(reached.shape)
    return out, status


def _stored(x: Array) -> Array:
    """Integers are added as unsigned ones, since signed overflow is undefined."""
    return x.view(f"u{x.itemsize}") if x.dtype in dtypes.INTEGERS else x


@functools.cache
def _loop(dtype: DType, src_dtype: DType, is_line: bool) -> Callable[..., None]:
    from tensord_service.backends.cpu import (
        jit,  # Numba is slow to import
        scatter_loops,  # Numba is slow to import
    )

    make = scatter_loops.along if is_line else scatter_loops.across
    name = f"scatter_add_{dtype.name}_{src_dtype.name}_{make.__name__}"
    return jit.compile_kernel(make(dtype), name, scatter_loops.signature(dtype, src_dtype))
