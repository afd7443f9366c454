"""Lowerings of reductions, scans and sorting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.ops import OPS
from tensord.spec.sizes import statically_equal
from tensord.spec.tensor import Axes, Tensor
from tensord.torch._arrays import dtype_of
from tensord.torch._aten.table import Output, lowers


def _axes(x: Tensor, dim: int | Sequence[int] | None) -> Axes:
    """Convert PyTorch's `dim`, in which an empty list means every dim, and a 0-d tensor accepts dim 0."""
    return None if not x.ndim or dim is None else dim if isinstance(dim, int) else tuple(dim) or None


def _reduction(name: str, out: Output, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return OPS[name].function(x if dtype is None else out.cast(x), axis=_axes(x, dim), keepdims=keepdim)


for _name, _overloads in {
    "sum": "sum.dim_IntList", "mean": "mean mean.dim", "prod": "prod prod.dim_int",
    "max": "amax max", "min": "amin min",
    "any": "any any.dim", "argmax": "argmax", "argmin": "argmin",
}.items():  # fmt: skip
    lowers(_overloads)(functools.partial(_reduction, _name))


@lowers("any.dims")
def _any(out: Output, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Any:
    """Unlike in the other reductions, an empty list of dims reduces nothing."""
    return x != 0 if dim is not None and not dim else _reduction("any", out, x, dim, keepdim)


def _extreme(name: str, out: Output, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return [_reduction(op, out, x, dim, keepdim) for op in (name, f"arg{name}")]


def _scan(name: str, out: Output, x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    return OPS[name].function(out.cast(x), dim)


for _name in ("max", "min"):
    lowers(f"{_name}.dim")(functools.partial(_extreme, _name))
for _name in ("cummin", "cummax", "cumsum", "cumprod", "logcumsumexp"):
    lowers(_name)(functools.partial(_scan, _name))


@lowers("var.correction")
def _var(out: Output, x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return td.var(x, axis=_axes(x, dim), correction=1 if correction is None else correction, keepdims=keepdim)


@lowers("var_mean.correction")
def _var_mean(
    out: Output, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Tensor]:
    return [_var(out, x, dim, correction=correction, keepdim=keepdim), _reduction("mean", out, x, dim, keepdim)]


@lowers("std.correction")
def _std(out: Output, x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    """Compute in float64, as PyTorch does, because the variance may overflow or underflow where its root does not."""
    wide = x.astype(dtypes.complex128 if x.dtype in dtypes.COMPLEXES else dtypes.float64, copy=False)
    return td.sqrt(_var(out, wide, dim, correction=correction, keepdim=keepdim))


@lowers("std_mean.correction")
def _std_mean(
    out: Output, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Tensor]:
    return [_std(out, x, dim, correction=correction, keepdim=keepdim), _reduction("mean", out, x, dim, keepdim)]


@lowers("linalg_vector_norm")
def _norm(
    out: Output, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = x if dtype is None else x.astype(dtype_of(dtype), copy=False)
    return td.linalg.vector_norm(x, axis=_axes(x, dim), keepdims=keepdim, ord=ord)


@lowers("sort sort.stable")
def _sort(
    out: Output, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Tensor]:
    if not x.ndim:
        return [x, td.zeros_like(x)]
    order = td.argsort(x, axis=dim, descending=descending)
    return [td.take_along_axis(x, order, axis=dim), order]


@lowers("topk")
def _topk(out: Output, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return td.topk(x, k, axis=dim, largest=largest) if x.ndim else [x, td.zeros_like(x)]


def _select_sorted(x: Tensor, dim: int, keepdim: bool, find_rank: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Return the values and the indices at the rank that `find_rank` picks in each sorted line. NaN is sorted last."""
    if not x.ndim:
        return [x, td.zeros_like(x)]
    lines = td.moveaxis(x, dim, -1)
    order = td.argsort(lines)
    index = td.take_along_axis(order, find_rank(td.take_along_axis(lines, order)))
    results = td.take_along_axis(lines, index), index
    return [td.moveaxis(result, -1, dim) if keepdim else result[..., 0] for result in results]


@lowers("kthvalue")
def _kthvalue(out: Output, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _select_sorted(
        x, dim, keepdim, lambda lines: td.full((*lines.shape[:-1], 1), k - 1, dtype=dtypes.int64, device=x.device)
    )


def _median_rank(lines: Tensor, *, skips_nan: bool) -> Tensor:
    """Return the rank of the lower median, or that of the first NaN if it is not skipped."""
    size = lines.shape[-1]
    numbers = td.count_nonzero(~td.isnan(lines), axis=-1, keepdims=True)
    if skips_nan:
        return (td.where(numbers == 0, size, numbers) - 1) // 2
    return td.where(numbers == size, (size - 1) // 2, numbers)


@lowers("median.dim nanmedian.dim")
def _median(out: Output, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return _select_sorted(x, dim, keepdim, functools.partial(_median_rank, skips_nan=out.op._opname == "nanmedian"))


@lowers("median nanmedian")
def _median_of_all(out: Output, x: Tensor) -> Tensor:
    if statically_equal(x.size, 0):
        return td.full((), out.cast(math.nan), dtype=out.dtype, device=out.device)
    line = td.sort(x.reshape(-1))
    return line[_median_rank(line, skips_nan=out.op._opname == "nanmedian")][0]


def _mode_rank(lines: Tensor) -> Tensor:
    """Return the last rank of the first of the longest runs of equal elements."""
    ranks = td.arange(lines.shape[-1], device=lines.device)
    starts = td.cummax(td.where(lines == td.roll(lines, 1, axis=-1), 0, ranks), -1).values
    return td.argmax(ranks - starts, axis=-1, keepdims=True)


@lowers("mode")
def _mode(out: Output, x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _select_sorted(x, dim, keepdim, _mode_rank)
