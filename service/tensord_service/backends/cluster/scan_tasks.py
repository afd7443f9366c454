"""The tasks of a scan, which run on Dask workers.

A carry has the public layout: the accumulator, its index and a count of elements, stacked along the scanned dim.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops.definition import Tag
from tensord.spec.ops.scans import CARRY_SIZE, carry_dtype, cumprod
from tensord.spec.sizes import with_size
from tensord_service.backends.cluster.tasks import Call, ChunkRunner, errors_attributed_to
from tensord_service.backends.cpu.scan_kernels import kernel_for
from tensord_service.backends.cpu.scan_plan import Scan
from tensord_service.kernels.scan_lines import check_carry, lines_of

_BLOCK_LENGTH = 512  # the product of this many mantissas stays within the range of float64
_MAX_EXPONENT = 1 << 13  # scaling by this overflows or underflows every float64


class Total(NamedTuple):
    """The carry from scanning one chunk by itself. A product's value is its accumulator times `2 ** exponent`."""

    carry: Array
    restarts: Array | np.bool_ | bool
    exponent: Array | int = 0


def total(call: Call, dtype: DType, chunk: Array, reset: Array | None) -> Total:
    """Compute a chunk's total. This reads the chunk once, and allocates nothing of its size."""
    cpu, dim, reverse = ChunkRunner.current.cpu, call.arguments["dim"], call.arguments["reverse"]
    x = cpu.upload(np.asarray(chunk))
    resets = None if reset is None else np.broadcast_to(reset, x.shape)
    empty_carry = np.broadcast_to(np.zeros((), carry_dtype(dtype)), with_size(x.shape, dim, CARRY_SIZE))
    scan = Scan(
        kernel_for(call.op.name, dtype),
        x.data,
        lines_of(x.meta, dim),
        dtype,
        reverse,
        cpu.arrays.pool,
        resets,
        empty_carry,
    )
    result = Total(scan.final_carry(cpu.arrays.threads), resets is not None and resets.any(dim, keepdims=True))
    if call.op.function is not cumprod or not dtypes.is_inexact(dtype):
        return result
    product = _row(result.carry, 0, dim)
    with np.errstate(all="ignore"):
        if not (np.isfinite(product) & (np.abs(product) >= np.finfo(float).tiny)).all():
            # A product that is out of range may return to it once it is multiplied by the carry. An overflow after
            # a zero must not give NaN either. So the exponent is kept separately.
            factors = ChunkRunner.current.call("astype", x=x.data, dtype=dtype)[0].astype(product.dtype)
            product[...], exponent = _product(np.where(_is_before_reset(resets, dim, reverse), 1, factors), dim)
            return result._replace(exponent=exponent)
    return result


def check_initial_carry(call: Call, carry: Array) -> list[Array]:
    with errors_attributed_to(call):
        check_carry(call.op.name, carry, call.arguments["dim"])
    return [carry]


def carries(call: Call, earlier: Sequence[Array] | None, *totals: Total) -> list[Array]:
    """Return the carry after each of these chunks, continuing from the last of the `earlier` carries."""
    results = [earlier[-1] if earlier else np.zeros_like(totals[0].carry)]
    with np.errstate(all="ignore"):
        for chunk_total in totals:
            results.append(_next_carry(call, results[-1], chunk_total))
    return results[1:]


def scan_chunk(
    call: Call, start: int, group: Sequence[Array] | None, position: int, chunk: Array, reset: Array | None
) -> list[Array]:
    """Scan one chunk from the carry `group[position]`. `start` is the chunk's offset along the dim."""
    carry = group[position] if group else call.arguments["carry"]
    with errors_attributed_to(call):
        results = ChunkRunner.current.call(
            call.op.name, **{**call.arguments, "x": chunk, "reset": reset, "carry": carry}
        )
    if call.arguments["reverse"] and Tag.SELECTS_INDEX in call.op.tags:
        results[1] += start  # in reverse, a carry counts from the start of the chunk that it goes into
    ChunkRunner.current.require_space(results)
    return results if call.arguments["carry"] or not group else results[:-1]


def _next_carry(call: Call, carry: Array, chunk_total: Total) -> Array:
    """Combine a carry with the next chunk's total.

    The scan's own kernel combines the accumulators, so that ties and NaN behave as they do inside a chunk.
    """
    name, dim, reverse = call.op.name, call.arguments["dim"], call.arguments["reverse"]
    (state, index, offset), (new, new_index, count) = (
        [_row(x, n, dim) for n in range(CARRY_SIZE)] for x in (carry, chunk_total.carry)
    )
    is_fresh, exponent = (offset == 0) | chunk_total.restarts, chunk_total.exponent
    if is_product := call.op.function is cumprod and dtypes.is_inexact(carry.dtype):
        (state, state_exponent), (new, new_exponent) = _frexp(state), _frexp(new)
        exponent = exponent + new_exponent + np.where(is_fresh, 0, state_exponent)
    pairs = np.stack([state.reshape(-1), new.reshape(-1)])
    state, *chosen = [
        x[1].reshape(new.shape) for x in ChunkRunner.current.call(name, x=pairs, dim=0, reset=is_fresh.reshape(-1))
    ]
    if chosen:
        index = (
            np.where(chosen[0], new_index, index + count) if reverse else np.where(chosen[0], new_index + offset, index)
        )
    else:
        index = new_index
    return np.concatenate([_ldexp(state, exponent) if is_product else state, index, offset + count], dim)


def _row(carry: Array, row: int, dim: int) -> Array:
    return carry[(*[slice(None)] * dim, slice(row, row + 1))]


def _is_before_reset(resets: Array | None, dim: int, reverse: bool) -> Any:
    """Return, for each element, whether a reset follows it in the order of the scan."""
    if resets is None:
        return False
    ordered = np.flip(resets, dim) if reverse else resets
    later = ordered.cumsum(dim) < ordered.sum(dim, keepdims=True)
    return np.flip(later, dim) if reverse else later


def _product(factors: Array, dim: int) -> tuple[Array, Array]:
    """Return the product along a dim as a mantissa and an exponent, so that it cannot overflow."""
    exponent: Any = 0
    while True:
        factors, exponents = _frexp(factors)
        exponent = exponent + exponents.sum(dim, keepdims=True)
        if factors.shape[dim] == 1:
            return factors, exponent
        factors = np.multiply.reduceat(factors, np.arange(0, factors.shape[dim], _BLOCK_LENGTH), dim)


def _frexp(x: Array) -> tuple[Array, Array]:
    """Split real or complex numbers into a mantissa near 1 and an exponent of two."""
    exponent = np.frexp(np.maximum(np.abs(x.real), np.abs(x.imag)) if x.dtype.kind == "c" else x)[1].astype(np.int64)
    return _ldexp(x, -exponent), exponent


def _ldexp(x: Array, exponent: Any) -> Array:
    exponent, out = np.clip(exponent, -_MAX_EXPONENT, _MAX_EXPONENT).astype(np.int32), np.empty_like(x)
    np.ldexp(x.real, exponent, out=out.real)
    if x.dtype.kind == "c":
        np.ldexp(x.imag, exponent, out=out.imag)
    return out
