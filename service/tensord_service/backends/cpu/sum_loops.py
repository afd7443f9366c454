"""The Numba loops of floating-point sums, for a tensor of any strides.

A loop adds a short block of terms in float64, in whatever order vectorizes best. It then adds the block's sum to a
running total that tracks its own rounding error, so the error does not grow with the number of terms.

`memory` is the tensor's storage as a vector, and `origin` is the position of its first element there. `kept` and
`reduced` each hold a row of sizes and a row of strides. A loop computes the results `first` to `first + out.size` of
the kept dims, from the elements `start` to `stop` of the reduced dims, both counted in row-major order.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from tensord.spec.dtypes import Array, DType

_jit: Callable[[Callable[..., Any]], Any] = numba.njit(error_model="numpy")
_intrinsic: Callable[[Callable[..., Any]], Any] = intrinsic

_SEQUENTIAL_BLOCK = 16  # terms that are added one after another
_TILE_WIDTH = 1024  # columns whose partial sums stay in the first-level cache


def signature(dtype: DType) -> tuple[Any, ...]:
    memory = numba.types.Array(numba.from_dtype(dtype), 1, "C", readonly=True)
    integer, dims, vector = numba.int64, numba.int64[:, ::1], numba.float64[::1]
    return memory, integer, dims, dims, integer, integer, integer, vector, vector, numba.boolean, vector


@_intrinsic
def _add_in_any_order(typing: Any, total: Any, term: Any) -> Any:
    """An addition that LLVM may reorder with others like it. Numba's `fastmath` would loosen every operation."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc", "nsz"))

    return numba.float64(numba.float64, numba.float64), generate


@_jit
def _offset(position: int, dims: Array) -> int:
    """Return the distance in memory of the element at a row-major position."""
    offset = 0
    for dim in range(dims.shape[1] - 1, 0, -1):
        offset += position % dims[0, dim] * dims[1, dim]
        position //= dims[0, dim]
    return offset + position * dims[1, 0]  # type: ignore[no-any-return]


@_jit
def _compensated_add(total: float, error: float, term: float) -> tuple[float, float]:
    """Add a term to `total`, and that addition's rounding error to `error`. This is Knuth's TwoSum."""
    new_total = total + term
    taken = new_total - total
    return new_total, error + ((total - (new_total - taken)) + (term - taken))


@_jit
def _corrected(total: float, error: float) -> float:
    """The error of an infinite total is NaN, and must not replace it."""
    return total + error if np.isfinite(total) else total


@_jit
def _deviation(element: Any, scale: float, centre: float, is_squared: bool) -> float:
    deviation = np.float64(element) * scale - centre
    return deviation * deviation if is_squared else deviation


def along(dtype: DType, is_centred: bool) -> Callable[..., None]:
    """Return the loop for a tensor whose fastest dim is reduced. Without `is_centred`, a term is just an element."""
    # A vectorized block has many partial sums, and a narrower dtype has digits to spare.
    vector_block = 256 if dtype.itemsize == 8 else 4096

    def loop(
        memory: Array, origin: int, kept: Array, reduced: Array, first: int, start: int, stop: int,
        scales: Array, centres: Array, is_squared: bool, out: Array,
    ) -> None:  # fmt: skip
        length, stride = reduced[0, -1], reduced[1, -1]
        block = vector_block if stride == 1 else _SEQUENTIAL_BLOCK
        for result in range(out.size):
            base = origin + _offset(first + result, kept)
            scale, centre = (scales[result], centres[result]) if is_centred else (1.0, 0.0)
            total, error, position = 0.0, 0.0, start
            while position < stop:
                line_start, line_length = base + _offset(position, reduced), length - position % length
                line_length = min(line_length, stop - position)
                for done in range(0, line_length, block):
                    at, count, partial = line_start + done * stride, min(block, line_length - done), 0.0
                    if stride == 1:
                        line = memory[at : at + count]
                        for i in range(count):
                            term = _deviation(line[i], scale, centre, is_squared) if is_centred else np.float64(line[i])
                            partial = _add_in_any_order(partial, term)
                    else:
                        for i in range(count):
                            element = memory[np.uint64(at + i * stride)]
                            partial += _deviation(element, scale, centre, is_squared) if is_centred else element
                    total, error = _compensated_add(total, error, partial)
                position += line_length
            out[result] = _corrected(total, error)

    return loop


def across(dtype: DType, is_centred: bool) -> Callable[..., None]:
    """Return the loop for a tensor whose fastest dim is kept. It adds rows to a tile of partial sums."""
    block = _SEQUENTIAL_BLOCK if dtype.itemsize == 8 else 1024

    def loop(
        memory: Array, origin: int, kept: Array, reduced: Array, first: int, start: int, stop: int,
        scales: Array, centres: Array, is_squared: bool, out: Array,
    ) -> None:  # fmt: skip
        length, stride = kept[0, -1], kept[1, -1]
        partials, errors = np.zeros(_TILE_WIDTH), np.zeros(_TILE_WIDTH)
        left = 0
        while left < out.size:
            width = min(_TILE_WIDTH, out.size - left, length - (first + left) % length)
            base, totals = origin + _offset(first + left, kept), out[left : left + width]
            scale, centre = scales[left : left + width], centres[left : left + width]
            totals[:] = 0.0
            for top in range(start, stop, block):
                for position in range(top, min(top + block, stop)):
                    at = base + _offset(position, reduced)
                    if stride == 1:
                        row = memory[at : at + width]
                        for j in range(width):
                            partials[j] += _deviation(row[j], scale[j], centre[j], is_squared) if is_centred else row[j]
                    else:
                        for j in range(width):
                            value = memory[np.uint64(at + j * stride)]
                            partials[j] += _deviation(value, scale[j], centre[j], is_squared) if is_centred else value
                for j in range(width):
                    totals[j], errors[j] = _compensated_add(totals[j], errors[j], partials[j])
                    partials[j] = 0.0
            for j in range(width):
                totals[j], errors[j] = _corrected(totals[j], errors[j]), 0.0
            left += width

    return loop
