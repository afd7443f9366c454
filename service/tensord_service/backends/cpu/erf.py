"""The error function, which NumPy lacks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tensord.spec.dtypes import Array, DType
from tensord_service.kernels.overrides.arrays import write_result


def erf(x: Array, out: Array | None = None) -> Array:
    result = np.array(x, order="K")
    _loop(x.dtype)(result.ravel("K"))
    output: Array = write_result(out, result, x.dtype)
    return output


@functools.cache
def _loop(dtype: DType) -> Callable[..., None]:
    import numba  # Numba is slow to import.

    from tensord_service.backends.cpu.jit import compile_kernel

    def loop(x: Array) -> None:
        for i in range(x.size):
            x[i] = math.erf(x[i])

    return compile_kernel(loop, f"erf_{dtype.name}", (numba.from_dtype(dtype)[::1],))
