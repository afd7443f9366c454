"""Lowerings of the ops that search for elements, select them by a mask, or find the distinct ones.

Most of these have a result whose shape depends on data, so they run at once, and have no `examples`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.sizes import statically_equal, wrap_axis
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import dtype_of
from tensord.torch._aten.checks import checked, in_range
from tensord.torch._aten.operands import as_tensor
from tensord.torch._aten.table import Output, lowers


def _promoted(out: Output, a: Any, b: Any) -> list[Tensor]:
    """Convert the op's first two arguments to tensors of the dtype in which PyTorch compares them."""
    common = out._replace(dtype=dtype_of(torch.result_type(*out.arguments[:2])))
    return [as_tensor(common, a), as_tensor(common, b)]


def search_rows(rows: Tensor, values: Tensor, *, right: bool) -> Tensor:
    """Return where each value belongs in its sorted row. As in PyTorch, a NaN belongs at the end."""

    def precedes(elements: Tensor, values: Tensor) -> Tensor:
        return ~(elements > values if right else elements >= values)

    if rows.ndim == 1:
        found = td.searchsorted(rows, values, side="right" if right else "left")
        return td.where(td.isnan(values), rows.shape[0], found) if values.dtype in dtypes.FLOATS else found
    if statically_equal(values.shape[-1], 1):
        return td.sum(precedes(rows, values), axis=-1, keepdims=True)

    length = int(rows.shape[-1])
    found = td.zeros(values.shape, dtype=dtypes.int64, device=rows.device)
    for bit in reversed(range(length.bit_length())):
        probe = td.minimum(found + 2**bit, length)
        found = td.where(precedes(td.take_along_axis(rows, probe - 1), values), probe, found)
    return found


@lowers("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    out: Output, rows: Tensor, values: Any, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Tensor:
    if side not in (None, "left", "right"):
        raise InvalidArgumentError(f"side is {side!r}; use 'left' or 'right'")
    rows, values = _promoted(out, rows, values)
    if sorter is not None:
        rows = td.take_along_axis(rows, in_range(sorter, rows.shape[-1]))
    return search_rows(rows, values, right=right or side == "right")


@lowers("bucketize.Tensor bucketize.Scalar")
def _bucketize(out: Output, x: Any, boundaries: Tensor, *, right: bool = False, **_: Any) -> Tensor:
    values, boundaries = _promoted(out, x, boundaries)
    return search_rows(boundaries, values, right=right)


@lowers("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def _isin(out: Output, elements: Any, candidates: Any, *, invert: bool = False, **_: Any) -> Tensor:
    return td.isin(*_promoted(out, elements, candidates), invert=invert)


@lowers("equal")
def _equal(out: Output, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(td.all(td.equal(*_promoted(out, a, b))))


@lowers("nonzero")
def _nonzero(out: Output, x: Tensor) -> Tensor:
    return td.stack(td.nonzero(x if x.ndim else x[None]), axis=1)[:, : x.ndim]


def _compacted(values: Tensor, mask: Tensor, size: int, fill: int) -> Tensor:
    """Return the first `size` elements of the vector `values[mask]`, followed by `fill` if there are fewer."""
    slots = td.where(mask, td.minimum(td.cumsum(mask, 0) - 1, size), size)  # The extra slot takes all the others.
    return td.setitem(td.full(size + 1, fill, dtype=values.dtype, device=values.device), (slots,), values)[:size]


@lowers("nonzero_static")
def _nonzero_static(out: Output, x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not (x.ndim and x.size):
        return td.full((size, x.ndim), fill_value, device=out.device)
    offsets = _compacted(td.arange(x.size, device=out.device), x.reshape(-1) != 0, size, -1)
    columns = [offsets // math.prod(x.shape[dim + 1 :]) % length for dim, length in enumerate(x.shape)]
    return td.where(offsets[:, None] < 0, fill_value, td.stack(columns, axis=1))


def _broadcast_with_mask(x: Tensor, mask: Tensor) -> Sequence[Tensor]:
    if mask.dtype != dtypes.bool_:
        raise DTypeError(f"the mask is {dtypes.NAMES[mask.dtype]}, but must be bool")
    return td.broadcast_arrays(x, mask)


@lowers("masked_select")
def _masked_select(out: Output, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = _broadcast_with_mask(x, mask)
    return x[mask]


@lowers("masked_scatter")
def _masked_scatter(out: Output, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = _broadcast_with_mask(x, mask)
    count = td.sum(mask)
    mask = checked(mask, count <= source.size, "the mask selects {} elements, and source has fewer", values=count)
    positions = td.minimum(td.cumsum(mask.reshape(-1), 0), source.size).reshape(x.shape)
    return td.where(mask, td.take(td.pad(source.reshape(-1), [(1, 0)]), positions), x)


@lowers("masked_scatter_backward")
def _masked_scatter_backward(out: Output, gradient: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    gradient, mask = _broadcast_with_mask(gradient, mask)
    return _compacted(gradient.reshape(-1), mask.reshape(-1), math.prod(sizes), 0).reshape(tuple(sizes))


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(out: Output, repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.ndim != 1:
        raise InvalidArgumentError(f"repeats has shape {repeats.shape}, but must be a vector")
    if output_size is None:
        return td.repeat(td.arange(repeats.size, dtype=repeats.dtype, device=out.device), repeats)
    repeats = checked(repeats, repeats >= 0, "repeats holds {}; use 0 or more", values=repeats)
    total = td.sum(repeats)
    repeats = checked(repeats, total == output_size, "output_size must be the sum of repeats, {}", values=total)
    return td.searchsorted(td.cumsum(repeats, 0), td.arange(output_size, device=out.device), side="right")


@lowers("_unique2")
def _unique(out: Output, x: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    values, _, inverse, counts = td.unique_all(x)
    return values, inverse, counts


@lowers("_unique")
def _unique_without_counts(out: Output, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return td.unique_inverse(x)


def _as_rows(x: Tensor, dim: int) -> Tensor:
    """Return a matrix with a row for each slice of `x` along `dim`."""
    moved = td.moveaxis(x, wrap_axis(dim, x.ndim), 0)
    if moved.shape[0] and not x.size:
        raise InvalidArgumentError(f"x has shape {x.shape}, so its slices along dim {dim} are empty")
    return moved.reshape(moved.shape[0], math.prod(moved.shape[1:]))


@lowers("unique_dim_consecutive")
def _runs(out: Output, x: Tensor, dim: int, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows = _as_rows(x, dim)
    is_first = td.pad(td.any(rows[1:] != rows[:-1], axis=1), [(1, 0)], constant_values=True)[: rows.shape[0]]
    [starts] = td.nonzero(is_first)
    counts = td.diff(td.pad(starts, [(0, 1)], constant_values=rows.shape[0]))
    return td.take(x, starts, axis=dim), td.cumsum(is_first, 0) - 1, counts


@lowers("unique_consecutive")
def _unique_consecutive(
    out: Output, x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is not None and x.ndim:
        return _runs(out, x, dim)
    values, inverse, counts = _runs(out, x.reshape(-1), 0)
    return values, inverse.reshape(x.shape), counts


def _ranks(x: Tensor) -> Tensor:
    """Replace each element by the number of smaller ones."""
    return td.searchsorted(td.sort(x.reshape(-1)), x)


@lowers("unique_dim")
def _unique_slices(out: Output, x: Tensor, dim: int, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the slices lexicographically, by merging neighbouring columns into one key until a single key is left."""
    keys = _ranks(_as_rows(x, dim))
    while keys.shape[1] > 1:
        keys = td.pad(keys, [(0, 0), (0, keys.shape[1] % 2)])
        keys = _ranks(keys[:, 0::2] * keys.size + keys[:, 1::2])
    order = td.argsort(keys.reshape(-1))
    values, inverse, counts = _runs(out, td.take(x, order, axis=dim), dim)
    return values, td.setitem(inverse, (order,), inverse), counts
