"""Quantiles, histograms and correlations. They skip missing values. A NaN is a value, as in NumPy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import casts, creation, joining, linalg, reductions, statistic_steps, views
from tensord.spec.ops import elementwise as e
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite, primitive
from tensord.spec.promotion import check_cast
from tensord.spec.sizes import Size, as_float, require, statically_equal, wrap_axes
from tensord.spec.tensor import Axes, DependsOnData, Tensor, TensorType

__all__ = ["bincount", "corrcoef", "cov", "histogram", "median", "quantile"]

_OBSERVATIONS = [[1.0, 2.0, 4.0], [3.0, 1.0, 2.0]]


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


def as_lines(x: Tensor, axis: Axes) -> Tensor:
    """Return a matrix with one row for each result of a reduction along `axis`. An empty row gets one NaN."""
    dtype, axes = dtypes.to_inexact(e.ordered(x.dtype)), sorted(wrap_axes(axis, x.ndim))
    kept = [dim for dim in range(x.ndim) if dim not in axes]
    count, length = math.prod([x.shape[dim] for dim in kept]), reductions.reduced_count(x.shape, axis)
    lines = views.permute_dims(x, [*kept, *axes]).reshape(count, length)
    if not statically_equal(length, 0):
        return lines
    return joining.concat((lines, creation.full((count, 1), math.nan, dtype=dtype, device=x.device)), axis=1)


def _lengths(lines: Tensor) -> Tensor:
    return creation.full((1, 1), lines.shape[1], dtype=dtypes.int64, device=lines.device)


def _neighbours(lines: Tensor, lengths: Tensor, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order statistics `below` and `above` of each line as floats, or NaN if the line has a NaN."""
    count, is_floating = below.shape[1], dtypes.is_inexact(lines.dtype)
    ranks = joining.concat((below, above, lengths - 1) if is_floating else (below, above), axis=1)
    values, _ = reductions.upcast(statistic_steps.order_statistics(lines, ranks))
    if is_floating:  # NaN sorts last.
        values = e.where(e.isnan(values[:, -1:]), values[:, -1:], values)
    return values[:, :count], values[:, count : 2 * count]


def line_medians(lines: Tensor, lengths: Tensor) -> Tensor:
    """Return the median of the `lengths` smallest elements of each line, as a column."""
    low, high = _neighbours(lines, lengths, (lengths - 1) // 2, lengths // 2)
    total = low + high
    return e.where(e.isinf(total), low / 2 + high / 2, total / 2).astype(dtypes.to_inexact(lines.dtype))


def line_quantiles(lines: Tensor, lengths: Tensor, q: Tensor | float) -> Tensor:
    """Return the quantiles of the `lengths` smallest elements of each line, with a column for each element of `q`."""
    if isinstance(q, Tensor):
        q = statistic_steps.check_range(q, "q", 0, 1).reshape(1, q.size).astype(reductions.accumulator_dtype(lines))
    elif not 0 <= q <= 1:
        raise InvalidArgumentError(f"q is {q}; use 0 to 1")
    positions = (lengths - 1).astype(reductions.accumulator_dtype(lines)) * q
    floor = e.floor(positions)
    below, above = (e.minimum(rank.astype(dtypes.int64), lengths - 1) for rank in (floor, e.ceil(positions)))
    low, high = _neighbours(lines, lengths, below, above)

    # At a whole position both neighbours are the same element, and a weight of 0 would turn an infinity into NaN.
    fraction = e.where(positions == floor, 0.5, positions - floor)
    weight, complement, distance = fraction.astype(low.dtype), (1 - fraction).astype(low.dtype), high - low
    from_nearest = e.where(fraction < 0.5, low + distance * weight, high - distance * complement)
    result = e.where(e.isfinite(distance), from_nearest, low * complement + high * weight)
    return result.astype(dtypes.to_inexact(lines.dtype))


def from_lines(columns: Tensor, x: Tensor, q: Tensor | float, axis: Axes, keepdims: bool) -> Tensor:
    """Give the quantiles of the lines of `x` the shape of `q`, followed by that of the reduction."""
    leading = q.shape if isinstance(q, Tensor) else ()
    return columns.T.reshape((*leading, *reductions.reduced_shape(x.shape, axis, keepdims)))


@composite(Tag.REDUCTION, x=MATRIX, axis=1)
def median(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the middle element along `axis`, or the mean of the middle two.

    It is float64 for integers, and NaN if there are no elements or one of them is NaN.
    """
    lines = as_lines(x, axis)
    return from_lines(line_medians(lines, _lengths(lines)), x, 0.5, axis, keepdims)


@composite(Tag.REDUCTION, x=MATRIX, q=0.25, axis=1)
def quantile(x: Tensor, /, q: Tensor | float, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the quantile `q`, from 0 to 1, along `axis`. It is interpolated linearly between two elements.

    If `q` is a tensor or a list, its dims come first in the result. The result is float64 for integers, and NaN if
    there are no elements or one of them is NaN.
    """
    lines = as_lines(x, axis)
    return from_lines(line_quantiles(lines, _lengths(lines), q), x, q, axis, keepdims)


def extremes_for_bins(a: Tensor, bins: Size | Tensor, range: Sequence[float] | None) -> Tensor:
    """Return the smallest and the largest element of `a` if the bins depend on them, and otherwise an empty vector."""
    if isinstance(bins, Tensor) or range is not None or statically_equal(a.size, 0):
        return creation.zeros(0, dtype=a.dtype, device=a.device)
    return joining.stack((a.min(), a.max()))


def count_in_bins(
    a: Tensor, extremes: Tensor, bins: Size | Tensor, range: Sequence[float] | None, density: bool | None,
    weights: Tensor | None,
) -> Histogram:  # fmt: skip
    """Return the histogram of `a`, given its `extremes_for_bins`."""
    if weights is not None:
        statistic_steps.require_shape("weights", weights, a.shape)
    edges = statistic_steps.bin_edges(extremes, bins, range)
    if range is not None and not isinstance(bins, Tensor) and a.dtype in dtypes.INTEGERS:
        for bound, is_within in zip(range, (e.greater_equal, e.less_equal), strict=True):
            # An integer just outside such a bound could round to the same float as the outer edge.
            if type(bound) is int and abs(bound) >= 2**53:
                weights = e.where(is_within(a, bound), True if weights is None else weights, False)

    hist = statistic_steps.bin_totals(a.reshape(a.size), edges, None if weights is None else weights.reshape(a.size))
    if density:
        hist = hist.astype(_statistic_dtype(hist))
        hist = hist / joining.diff(edges.astype(dtypes.float64)) / hist.sum()
    return Histogram(hist, edges)


@composite(a=VECTOR, bins=2)
def histogram(
    a: Tensor,
    bins: Size | Tensor = 10,
    range: Sequence[float] | None = None,
    density: bool | None = None,
    weights: Tensor | None = None,
) -> Histogram:
    """Return the number of elements of `a` in each bin, and the edges of the bins, like `numpy.histogram`.

    `bins` is a vector of edges, or a number of equal bins over `range`, which by default runs from the smallest element
    to the largest. A bin includes its left edge, and the last bin also its right edge. With `weights`, each element
    counts as its weight. With `density`, the result is scaled so that its integral is 1.
    """
    return count_in_bins(a, extremes_for_bins(a, bins, range), bins, range, density, weights)


def _bincount(x: Tensor, weights: Tensor | None, minlength: Size) -> tuple[TensorType]:
    if dtypes.is_inexact(x.dtype):
        raise DTypeError(f"x must be integers, not {NAMES[x.dtype]}; cast it with astype, or use histogram")
    statistic_steps.require_rank("x", x, 1)
    statistic_steps.require_bin_count("minlength", minlength, 0)
    if weights is None:
        return (DependsOnData(dtypes.int64),)
    check_cast("weights", weights.dtype, dtypes.float64)
    statistic_steps.require_shape("weights", weights, x.shape)
    return (DependsOnData(dtypes.float64),)


@primitive(_bincount, Tag.DATA_DEPENDENT_SHAPE, x=[0, 1, 1, 3], weights=VECTOR)
def bincount(x: Tensor, /, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    """Return how often each integer from 0 up to the largest occurs in the vector `x`, like `numpy.bincount`.

    The result has at least `minlength` elements. With `weights`, it has the sums of the weights, in float64.
    """


def _statistic_dtype(x: Tensor) -> DType:
    return dtypes.to_double(dtypes.to_inexact(x.dtype))


def as_variables(x: Tensor, y: Tensor | None, rowvar: bool, dtype: DType | None) -> tuple[Tensor, DType]:
    """Return a matrix with a row for each variable, in the dtype to compute in, and the dtype of the result."""
    parts = []
    for part in (x,) if y is None else (x, y):
        if part.ndim > 2:
            raise InvalidArgumentError(f"it takes vectors and matrices, not shape {part.shape}")
        rows = part.reshape(1, part.size) if part.ndim < 2 else part if rowvar else part.T
        parts.append(rows.astype(reductions.accumulator_dtype(part)))
    first, last = parts[0].shape[1], parts[-1].shape[1]
    require(first == last, lambda: f"y has {last} observations of each variable, but must have {first}")
    variables = parts[0] if y is None else joining.concat(tuple(parts))

    if dtype is None:
        return variables, _statistic_dtype(variables)
    if not dtypes.is_inexact(dtype):
        raise DTypeError(f"dtype {NAMES[dtype]} cannot hold the result; use a floating or complex dtype")
    check_cast("the result", variables.dtype, dtype)
    return variables, dtype


def observation_weights(
    variables: Tensor, fweights: Tensor | None, aweights: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Check the weights of `cov`, and return their product and `aweights` as floats, or None if there are none."""

    def checked(name: str, weights: Tensor | None) -> Tensor | None:
        if weights is None:
            return None
        statistic_steps.require_shape(name, weights, variables.shape[1:])
        return statistic_steps.check_range(weights, name, 0).astype(dtypes.real_of(variables.dtype))

    fweights, aweights = checked("fweights", fweights), checked("aweights", aweights)
    if fweights is None:
        return aweights, aweights
    return fweights if aweights is None else fweights * aweights, aweights


def correction_of(bias: bool, ddof: int | None) -> int:
    return int(not bias) if ddof is None else ddof


def _deviation_products(variables: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the sum of the products of the deviations of each two variables from their means."""
    if weights is None:
        deviations = variables - variables.mean(1, keepdims=True)
        errors = deviations.mean(1, keepdims=True)  # The means were rounded, and that must not count as covariance.
        return deviations @ e.conj(deviations).T - errors * e.conj(errors).T * variables.shape[1]

    deviations = variables
    for _ in range(2):  # The second subtraction removes the rounding error of the first mean.
        deviations = deviations - (deviations @ weights)[:, None] / weights.sum()
    return (deviations * weights) @ e.conj(deviations).T


@composite(m=_OBSERVATIONS)
def cov(
    m: Tensor,
    y: Tensor | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Return the covariance matrix of the variables in `m` and `y`, like `numpy.cov`.

    Each row is a variable, or each column with `rowvar=False`, as in a data frame. The divisor is the number of
    observations minus `ddof`, which by default is 1, or 0 with `bias`. The result is NaN if that is not positive.
    `fweights` says how often each observation occurred, and `aweights` how much it counts. The default `dtype` has
    double precision.
    """
    variables, dtype = as_variables(m, y, rowvar, dtype)
    (weights, aweights), correction = observation_weights(variables, fweights, aweights), correction_of(bias, ddof)
    if weights is None:
        real = dtypes.real_of(variables.dtype)
        divisor = creation.full((), as_float(variables.shape[1]) - correction, dtype=real, device=m.device)
    else:
        total = weights.sum()
        divisor = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    covariances = _deviation_products(variables, weights) / e.where(divisor > 0, divisor, math.nan)
    return views.squeeze(covariances).astype(dtype)


def correlations(products: Tensor, norms: Tensor) -> Tensor:
    """Divide `products` by `norms` and by its transpose. Rounding neither passes 1 nor moves the diagonal from it."""
    norms = e.where(norms == 0, math.nan, norms)  # A constant variable's products may be tiny, and not exactly 0.
    ratios = products / (norms * norms.T)
    clipped = _clip(ratios.real)
    if ratios.dtype in dtypes.COMPLEXES:
        clipped = casts.make_complex(clipped, _clip(ratios.imag))
    is_diagonal = creation.eye(ratios.shape[0], dtype=dtypes.bool_, device=ratios.device)
    return e.where(is_diagonal & e.isfinite(ratios), 1, clipped)


def _clip(x: Tensor) -> Tensor:
    """Unlike `clip`, this leaves the whole gradient to an element that is exactly at a bound."""
    return e.where(abs(x) > 1, e.sign(x), x)


@composite(x=_OBSERVATIONS)
def corrcoef(x: Tensor, y: Tensor | None = None, rowvar: bool = True, *, dtype: DType | None = None) -> Tensor:
    """Return the matrix of Pearson's correlation coefficients of the variables in `x` and `y`, like `numpy.corrcoef`.

    Each row is a variable, or each column with `rowvar=False`, as in a data frame. A constant variable gives NaN. The
    default `dtype` has double precision.
    """
    variables, dtype = as_variables(x, y, rowvar, dtype)
    products = _deviation_products(variables)
    norms = e.sqrt(linalg.diagonal(products).real)
    return views.squeeze(correlations(products, norms[:, None])).astype(dtype)
