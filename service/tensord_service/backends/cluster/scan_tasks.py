"""A worker's share of a scan. A carry is as callers know it: the accumulator, its index and a count, along the dim."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops.definition import Tag
from tensord.spec.ops.scans import CARRY_SIZE, carry_dtype, cumprod
from tensord.spec.sizes import with_size
from tensord_service.backends.cluster.tasks import Bench, Call, blaming
from tensord_service.backends.cpu.scan_kernels import kernel_for
from tensord_service.backends.cpu.scan_plan import Scan
from tensord_service.kernels.scan_lines import check_carry, lines_of

_FACTORS = 512  # so many numbers near 1 have a product that float64 holds
_FARTHEST = 1 << 13  # an exponent that no float64 comes back from


class Total(NamedTuple):
    """The carry that a chunk leaves if it gets none. A product is its accumulator times two to `exponent`."""

    carry: Array
    restarts: Array | np.bool_ | bool
    exponent: Array | int = 0


def total(call: Call, dtype: DType, chunk: Array, reset: Array | None) -> Total:
    """It reads the chunk once, and writes nothing of its size."""
    cpu, dim, reverse = Bench.here.cpu, call.arguments["dim"], call.arguments["reverse"]
    x = cpu.upload(np.asarray(chunk))
    resets = None if reset is None else np.broadcast_to(reset, x.shape)
    none = np.broadcast_to(np.zeros((), carry_dtype(dtype)), with_size(x.shape, dim, CARRY_SIZE))
    planned = Scan(
        kernel_for(call.op.name, dtype), x.data, lines_of(x.meta, dim), dtype, reverse, cpu.arrays.pool, resets, none
    )
    found = Total(planned.final_carry(cpu.arrays.threads), resets is not None and resets.any(dim, keepdims=True))
    if call.op.function is not cumprod or not dtypes.is_inexact(dtype):
        return found
    product = _row(found.carry, 0, dim)
    with np.errstate(all="ignore"):
        if not (np.isfinite(product) & (np.abs(product) >= np.finfo(float).tiny)).all():
            # Out of range alone, it may be in range with its carry. And after a zero, an overflow must not give NaN.
            factors = Bench.here.call("astype", x=x.data, dtype=dtype)[0].astype(product.dtype)
            product[...], exponent = _product(np.where(_is_forgotten(resets, dim, reverse), 1, factors), dim)
            return found._replace(exponent=exponent)
    return found


def checked(call: Call, given: Array) -> list[Array]:
    with blaming(call):
        check_carry(call.op.name, given, call.arguments["dim"])
    return [given]


def carries(call: Call, earlier: Sequence[Array] | None, *totals: Total) -> list[Array]:
    """The carry after each of these chunks."""
    found = [earlier[-1] if earlier else np.zeros_like(totals[0].carry)]
    with np.errstate(all="ignore"):
        for own in totals:
            found.append(_after(call, found[-1], own))
    return found[1:]


def scanned(
    call: Call, start: int, given: Sequence[Array] | None, position: int, chunk: Array, reset: Array | None
) -> list[Array]:
    """`start` is where the chunk lies along the dim."""
    carry = given[position] if given else call.arguments["carry"]
    with blaming(call):
        results = Bench.here.call(call.op.name, **{**call.arguments, "x": chunk, "reset": reset, "carry": carry})
    if call.arguments["reverse"] and Tag.SELECTS_INDEX in call.op.tags:
        results[1] += start  # in reverse, a carry counts from the start of the chunk that it goes into
    Bench.here.made(results)
    return results if call.arguments["carry"] or not given else results[:-1]


def _after(call: Call, carry: Array, own: Total) -> Array:
    """The accumulators meet in the scan's own kernel, so ties and NaN go as they do inside a chunk."""
    name, dim, reverse = call.op.name, call.arguments["dim"], call.arguments["reverse"]
    (state, index, offset), (new, found, count) = (
        [_row(x, n, dim) for n in range(CARRY_SIZE)] for x in (carry, own.carry)
    )
    is_fresh, exponent = (offset == 0) | own.restarts, own.exponent
    if is_product := call.op.function is cumprod and dtypes.is_inexact(carry.dtype):
        (state, before), (new, more) = _apart(state), _apart(new)
        exponent = exponent + more + np.where(is_fresh, 0, before)
    pairs = np.stack([state.reshape(-1), new.reshape(-1)])
    state, *chosen = [
        x[1].reshape(new.shape) for x in Bench.here.call(name, x=pairs, dim=0, reset=is_fresh.reshape(-1))
    ]
    if chosen:
        index = np.where(chosen[0], found, index + count) if reverse else np.where(chosen[0], found + offset, index)
    else:
        index = found
    return np.concatenate([_scaled(state, exponent) if is_product else state, index, offset + count], dim)


def _row(carry: Array, row: int, dim: int) -> Array:
    return carry[(*[slice(None)] * dim, slice(row, row + 1))]


def _is_forgotten(resets: Array | None, dim: int, reverse: bool) -> Any:
    """Whether a reset comes after an element, in the scan's order."""
    if resets is None:
        return False
    met = np.flip(resets, dim) if reverse else resets
    later = met.cumsum(dim) < met.sum(dim, keepdims=True)
    return np.flip(later, dim) if reverse else later


def _product(factors: Array, dim: int) -> tuple[Array, Array]:
    exponent: Any = 0
    while True:
        factors, own = _apart(factors)
        exponent = exponent + own.sum(dim, keepdims=True)
        if factors.shape[dim] == 1:
            return factors, exponent
        factors = np.multiply.reduceat(factors, np.arange(0, factors.shape[dim], _FACTORS), dim)


def _apart(x: Array) -> tuple[Array, Array]:
    """A number near 1, and a power of two."""
    exponent = np.frexp(np.maximum(np.abs(x.real), np.abs(x.imag)) if x.dtype.kind == "c" else x)[1].astype(np.int64)
    return _scaled(x, -exponent), exponent


def _scaled(x: Array, exponent: Any) -> Array:
    exponent, out = np.clip(exponent, -_FARTHEST, _FARTHEST).astype(np.int32), np.empty_like(x)
    np.ldexp(x.real, exponent, out=out.real)
    if x.dtype.kind == "c":
        np.ldexp(x.imag, exponent, out=out.imag)
    return out
