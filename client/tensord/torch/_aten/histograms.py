"""Lowerings of the ops that count elements in bins."""

import math
from collections.abc import Sequence
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops.statistic_steps import require_bin_count, require_shape
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import checked
from tensord.torch._aten.factories import evenly_spaced
from tensord.torch._aten.table import Output, lowers


@lowers("bincount")
def _bincount(out: Output, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is None or not x.size:
        return td.bincount(x, minlength=minlength)
    totals = td.bincount(x, weights, minlength)
    return totals.astype(dtypes.float32) if weights.dtype == dtypes.float32 else totals


def _outer_edges(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """Return the given range, or else that of the data. A range of one point is widened by `margin` on each side."""
    if x.dtype not in dtypes.FLOATS:
        raise DTypeError(f"a histogram takes floats, not {dtypes.NAMES[x.dtype]}")
    if given is None and x.size:
        low, high = (extreme(x).astype(dtypes.float64) for extreme in (td.min, td.max))
        low = checked(low, td.isfinite(low) & td.isfinite(high), "the range of the data is not finite; give a range")
    else:
        first, last = given or (0, 1)
        if not -math.inf < first <= last < math.inf:
            raise InvalidArgumentError(f"the range is {first} to {last}; use finite numbers, with the lower one first")
        low, high = (td.full((), edge, dtype=dtypes.float64, device=x.device) for edge in (first, last))
    widening = (low == high) * margin
    return (low - widening).astype(x.dtype), (high + widening).astype(x.dtype)


def _totals(slots: Tensor, is_inside: Tensor, count: int, weights: Tensor | None) -> Tensor:
    """Add up the weights in each of `count` slots. An extra slot takes the elements that are outside."""
    totals = td.zeros(count + 1, dtype=dtypes.float64, device=slots.device)
    return td.scatter_add(totals, 0, td.where(is_inside, slots, count), 1 if weights is None else weights)[:count]


@lowers("histc")
def _histc(out: Output, x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Find each bin by arithmetic in the dtype of `x`, as PyTorch does, so that rounding picks the same one."""
    require_bin_count("bins", bins, 1)
    x = x.reshape(-1).astype(dtypes.to_inexact(x.dtype), copy=False)
    low, high = _outer_edges(x, None if min == max else (min, max), 1.0)
    is_inside = (x >= low) & (x <= high)
    positions = td.where(is_inside, (x - low) * bins / (high - low), 0).astype(dtypes.int64)
    return _totals(td.clip(positions, 0, bins - 1), is_inside, bins, None)


def _equal_bins(x: Tensor, count: int, given: Sequence[float] | None) -> Tensor:
    """Return the edges of `count` equal bins."""
    require_bin_count("bins", count, 1)
    low, high = _outer_edges(x, given, 0.5)
    step = ((high - low) / count).astype(dtypes.float64)  # PyTorch rounds it to the dtype of the data.
    return evenly_spaced(low, high, count + 1, step).astype(x.dtype)


def _coordinates(x: Tensor, bins: Sequence[Any]) -> Sequence[Tensor]:
    if x.ndim < 2 or x.shape[-1] != len(bins):
        raise InvalidArgumentError(f"x has shape {x.shape}, but needs two or more dims, and {len(bins)} in the last")
    return [x[..., dim].reshape(-1) for dim in range(len(bins))]


@lowers("_histogramdd_bin_edges")
def _bin_edges(out: Output, x: Tensor, bins: Sequence[int], *, range: Any = None, **_: Any) -> list[Tensor]:
    if range is not None and len(range) != 2 * len(bins):
        raise InvalidArgumentError(f"range has {len(range)} numbers, but must have {2 * len(bins)}")
    return [
        _equal_bins(coordinate, count, range and range[2 * dim : 2 * dim + 2])
        for dim, (coordinate, count) in enumerate(zip(_coordinates(x, bins), bins, strict=True))
    ]


@lowers("_histogramdd_from_bin_tensors")
def _from_edges(
    out: Output, x: Tensor, bins: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    slots: Any = 0
    is_inside: Any = True
    volumes: Any = td.ones((), dtype=dtypes.float64, device=out.device)
    for coordinate, edges in zip(_coordinates(x, bins), bins, strict=True):
        require_bin_count("the number of bins", count := edges.size - 1, 1)
        slots = slots * count + td.minimum(td.searchsorted(edges, coordinate, side="right") - 1, count - 1)
        is_inside = (coordinate >= edges[:1]) & (coordinate <= edges[-1:]) & is_inside
        volumes = volumes[..., None] * td.diff(edges)

    if weight is not None:
        require_shape("weight", weight, x.shape[:-1])
        weight = weight.reshape(-1)
    totals = _totals(slots, is_inside, volumes.size, weight).reshape(volumes.shape)
    return (totals / td.sum(totals) / volumes if density else totals).astype(x.dtype)


@lowers("_histogramdd_from_bin_cts")
def _from_counts(out: Output, x: Tensor, bins: Sequence[int], *, range: Any = None, **options: Any) -> Tensor:
    return _from_edges(out, x, _bin_edges(out, x, bins, range=range), **options)


@lowers("histogram.bin_ct histogram.bins_tensor")
def _histogram(
    out: Output, x: Tensor, bins: Any = 100, *, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    points = x.reshape(x.size, 1)
    [edges] = [bins] if isinstance(bins, Tensor) else _bin_edges(out, points, [bins], range=range)
    weight = None if weight is None else weight.reshape(-1)
    return _from_edges(out, points, [edges], weight=weight, density=density), edges
