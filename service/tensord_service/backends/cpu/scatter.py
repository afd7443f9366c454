"""`scatter_add` on the CPU's threads. One thread adds each line along `dim` in order, so results are repeatable."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.backends.cpu.arrays import MIN_PARALLEL_SIZE, NumpyArrays, unbroadcast
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.accumulation import scatter_accumulator
from tensord_service.kernels.overrides import indexing
from tensord_service.kernels.overrides.arrays import cast, write_result

MIN_COMPILED_SIZE = 1 << 13  # In elements of the index. Fewer are not worth the wait for compilation.
# The columns in a tile: few enough that their sums stay in the cache, but enough that threads share few cache lines.
MAX_TILE_WIDTH, MIN_TILE_WIDTH = 2048, 64


def scatter_add(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    [result] = op.infer(arguments)
    natives = op.replace(arguments, arrays.unwrap)
    x, index, dim = natives["x"], natives["index"], natives["dim"] % result.ndim
    if index.size < MIN_COMPILED_SIZE:
        return (arrays.wrap(cast(indexing.FUNCTIONS[op.name](arrays, result, **natives), x.dtype)),)

    working = dtypes.compute_dtype(x.dtype)
    src = unbroadcast(natives["src"]) if isinstance(natives["src"], np.ndarray) else natives["src"]
    src = np.broadcast_to(arrays.cast(src, working), index.shape)
    if index.dtype != dtypes.int64:
        index = np.broadcast_to(indexing.checked_indices(unbroadcast(index), dim, x.shape[dim]), index.shape)
    dense_operand = next((operand for operand in (index, src) if unbroadcast(operand).size == operand.size), None)
    order = sorted(range(x.ndim), key=lambda d: 0 if dense_operand is None else -abs(dense_operand.strides[d]))
    x, operands = x.transpose(order), (order.index(dim), index.transpose(order), src.transpose(order))

    # A run of equal positions is added in double precision anyway. So a wide copy of the result is needed only if the
    # index returns to an earlier position, which the indices of cummin and cummax never do.
    accumulator = scatter_accumulator(x.dtype, index.shape[dim])
    out, (is_out_of_range, descends) = _add(arrays, x, working, *operands, must_ascend=accumulator != working)
    if descends and not is_out_of_range:
        del out
        out, (is_out_of_range, _) = _add(arrays, x, accumulator, *operands, must_ascend=False)
    if is_out_of_range:
        indexing.checked_indices(unbroadcast(index), dim, result.shape[dim])  # This raises the error.
    return (arrays.wrap(cast(out, x.dtype).transpose(np.argsort(order))),)


def _add(
    arrays: NumpyArrays, x: Array, dtype: DType, dim: int, index: Array, src: Array, *, must_ascend: bool
) -> tuple[Array, Array]:
    """Add `src` to a copy of `x` in `dtype`, and return that copy and the loops' status flags."""
    out = arrays.empty(x.shape, dtype)
    arrays.map(lambda part, out: write_result(out, part, dtype), [x], x.shape, dtype, out)
    region = out[tuple([slice(None if d == dim else size) for d, size in enumerate(index.shape)])]
    outer, n, inner = math.prod(index.shape[:dim]), index.shape[dim], math.prod(index.shape[dim + 1 :])
    folded = region.reshape(outer, out.shape[dim], inner)
    operands = _as_unsigned(folded), index.reshape(outer, n, inner), _as_unsigned(src.reshape(outer, n, inner))
    thread_count = arrays.threads.count if index.size >= MIN_PARALLEL_SIZE else 1
    width = min(inner, MAX_TILE_WIDTH, max(MIN_TILE_WIDTH, -(-inner * outer // thread_count)))
    height = -(-MIN_PARALLEL_SIZE // (n * width))
    loop, status = _loop(operands[0].dtype, operands[2].dtype, inner == 1), np.zeros(2, np.uint8)
    arrays.threads.run(
        functools.partial(loop, *[x[top : top + height, :, left : left + width] for x in operands], must_ascend, status)
        for top in range(0, outer, height)
        for left in range(0, inner, width)
    )
    if not np.may_share_memory(folded, out):
        region[...] = folded.reshape(region.shape)
    return out, status


def _as_unsigned(x: Array) -> Array:
    """View integers as unsigned ones, because signed overflow is undefined in LLVM."""
    return x.view(f"u{x.itemsize}") if x.dtype in dtypes.INTEGERS else x


@functools.cache
def _loop(dtype: DType, src_dtype: DType, is_line: bool) -> Callable[..., None]:
    from tensord_service.backends.cpu import jit, scatter_loops  # Numba is slow to import.

    build_loop = scatter_loops.along if is_line else scatter_loops.across
    name = f"scatter_add_{dtype.name}_{src_dtype.name}_{build_loop.__name__}"
    return jit.compile_kernel(build_loop(dtype), name, scatter_loops.signature(dtype, src_dtype))
