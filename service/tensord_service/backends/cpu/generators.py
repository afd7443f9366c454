"""`philox` on the CPU's threads. A block depends only on its number, so the values do not depend on the threads."""

import functools
from collections.abc import Callable, Sequence

from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.generators import BLOCK_BYTES
from tensord_service.backends.cpu.arrays import BLOCK_SIZE, NumpyArrays
from tensord_service.dispatch import hooks
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor


def philox(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    [result] = op.infer(arguments)
    width, loop = BLOCK_BYTES // result.dtype.itemsize, _loop(result.dtype)
    seed = int(arrays.unwrap(arguments["seed"])) % 2**64
    out = arrays.empty((-(-result.size // width) * width,), result.dtype)

    def fill(start: int) -> None:
        hooks.request.get().check()
        loop(out[start : start + BLOCK_SIZE], seed, arguments["stream"], start // width)

    arrays.threads.run(functools.partial(fill, start) for start in range(0, out.size, BLOCK_SIZE))
    return (arrays.wrap(out[: result.size].reshape(result.shape)),)


@functools.cache
def _loop(dtype: DType) -> Callable[..., None]:
    from tensord_service.backends.cpu import generator_loops, jit  # Numba is slow to import.

    return jit.compile_kernel(generator_loops.fill(dtype), f"philox_{dtype.name}", generator_loops.signature(dtype))
