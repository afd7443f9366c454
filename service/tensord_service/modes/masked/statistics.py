"""How sorting and the statistics treat missing values. Sorting puts them last, and the statistics skip them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensord.spec import dtypes
from tensord.spec.ops import creation, indexing, reductions, sorting, statistic_steps, statistics, views
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import conj, isfinite, sqrt, where
from tensord.spec.ops.gradients import stop_gradient
from tensord.spec.ops.masks import filled, mask_of, with_mask
from tensord.spec.sizes import statically_equal
from tensord.spec.tensor import Tensor
from tensord_service.autograd.tape import Tracked
from tensord_service.modes.masked.tensor import Masked, Rule, masked, split_mask, unsupported

# If a sum of squared deviations is less than this share of the sum that it was found from, too many digits cancelled.
_MIN_UNCANCELLED = 2.0**-10


def _require_plain(op: Op, arguments: Arguments, name: str) -> None:
    if isinstance(arguments.get(name), Masked):
        raise unsupported(op, name)


def _argsort(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Sort by value, and then stably by the mask, so that a missing element also comes after a NaN or an infinity."""
    x, axis = arguments["x"], arguments["axis"]
    by_value = sorting.argsort(filled(x, False), **{name: arguments[name] for name in ("axis", "descending", "stable")})
    by_mask = sorting.argsort(indexing.take_along_axis(x.mask, by_value, axis=axis), axis=axis)
    return (indexing.take_along_axis(by_value, by_mask, axis=axis),)


def _sort(op: Op, arguments: Arguments) -> Sequence[Any]:
    return (indexing.take_along_axis(arguments["x"], _argsort(op, arguments)[0], axis=arguments["axis"]),)


def _median_or_quantile(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Replace each missing element with a value that sorts last, and count ranks among the present ones only."""
    _require_plain(op, arguments, "q")
    x, q, axis = arguments["x"], arguments.get("q", 0.5), arguments["axis"]
    lines, mask = split_mask(statistics.as_lines(x, axis))
    is_empty_axis = statically_equal(reductions.reduced_count(x.shape, axis), 0)
    counts = (~mask).sum(1, keepdims=True) * int(not is_empty_axis)
    is_missing = counts == 0

    last = math.nan if dtypes.is_inexact(lines.dtype) else dtypes.bounds(lines.dtype)[1]
    # A line without a value gets zeros, since its NaN would reach the gradient of q.
    padding = where(is_missing, False, creation.full((), last, dtype=lines.dtype, device=x.device))
    lines, lengths = where(mask, padding, lines), where(is_missing, 1, counts)

    is_median = op.function is statistics.median
    columns = statistics.line_medians(lines, lengths) if is_median else statistics.line_quantiles(lines, lengths, q)
    return (statistics.from_lines(masked(columns, is_missing), x, q, axis, arguments["keepdims"]),)


def _present_weights(x: Tensor, weights: Tensor | None) -> Tensor:
    """Return the weight of each element, which is zero if the element or its weight is missing."""
    if weights is None:
        return ~mask_of(x)
    return where(mask_of(x), False, filled(weights, False))


def _histogram(op: Op, arguments: Arguments) -> Sequence[Any]:
    _require_plain(op, arguments, "bins")
    a, bins, bounds, weights = (arguments[name] for name in ("a", "bins", "range", "weights"))
    extremes = statistics.extremes_for_bins(a, bins, bounds)
    if isinstance(extremes, Masked):  # Without a value, the bins run from 0 to 1, as for an empty tensor.
        extremes = filled(extremes, creation.arange(2, device=a.device))
    weights = _present_weights(a, weights)
    return statistics.count_in_bins(filled(a, False), extremes, bins, bounds, arguments["density"], weights)


def _bincount(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Count each missing element as a 0, and then take those out of the first bin."""
    x, weights, minlength = arguments["x"], arguments["weights"], arguments["minlength"]
    totals = statistics.bincount(filled(x, False), None if weights is None else _present_weights(x, weights), minlength)
    if not isinstance(x, Masked):
        return (totals,)

    bins = creation.arange(totals.shape[0], device=x.device)
    if weights is None:
        totals = totals - where(bins == 0, x.mask.sum(), 0)
    return (totals[(bins < minlength) | ~x.mask.all()],)  # Missing elements alone need no bin.


class _Pairwise(NamedTuple):
    """For each two variables, sums over the observations that both have. See `statistic_steps.pair_moments`."""

    totals: Tensor  # of the weights
    products: Tensor
    squares: Tensor


def _shared_sums(present: Tensor, weights: Tensor | None) -> Tensor:
    """Return the total weight of the observations that each two variables share. `present` has ones and zeros."""
    return (present if weights is None else present * weights) @ present.T


def _pairwise(variables: Tensor, weights: Tensor | None) -> _Pairwise:
    """Find the sums of all pairs with matrix products, and then compute again those that lost too many digits.

    The products take deviations from each variable's own mean, and correct them to the mean of the shared observations.
    That cancels if the two means are far apart, or if the variable is constant where the pair overlaps.
    """
    is_present, x = ~mask_of(variables), filled(variables, 0)
    present = is_present.astype(dtypes.real_of(x.dtype))
    counts = present.sum(1, keepdims=True)
    centres = stop_gradient(x).sum(1, keepdims=True) / where(counts == 0, 1, counts)
    deviations = where(is_present, x - centres, 0)
    weighted = deviations if weights is None else deviations * weights

    totals = _shared_sums(present, weights)
    sums, divisors = weighted @ present.T, where(totals == 0, 1, totals)
    products = weighted @ conj(deviations).T - sums * conj(sums).T / divisors
    uncorrected = (weighted * conj(deviations)).real @ present.T
    squares = uncorrected - reductions.squared_magnitude(sums) / divisors

    # This is also false for NaN, which an infinity outside the shared observations leaves.
    is_accurate = (squares >= _MIN_UNCANCELLED * uncorrected) & isfinite(squares)
    pairs = ~(is_accurate & is_accurate.T) & (totals > 0)
    detached = None if weights is None else stop_gradient(weights)
    exact = statistic_steps.pair_moments(stop_gradient(x), is_present, pairs, detached)
    return _Pairwise(totals, _refined(products, exact.products, pairs), _refined(squares, exact.squares, pairs))


def _refined(estimate: Tensor, exact: Tensor, pairs: Tensor) -> Tensor:
    """Return the exact values at `pairs` and the estimate elsewhere, with the gradient of the estimate throughout."""
    if isinstance(estimate, Tracked):
        exact = exact + where(isfinite(estimate), estimate - stop_gradient(estimate), 0)
    return where(pairs, exact, estimate)


def _cov(op: Op, arguments: Arguments) -> Sequence[Any]:
    variables, dtype = statistics.as_variables(*[arguments[name] for name in ("m", "y", "rowvar", "dtype")])
    given = arguments["fweights"], arguments["aweights"]
    weights, aweights = statistics.observation_weights(variables, *[x if x is None else filled(x, 0) for x in given])
    for x in given:
        if isinstance(x, Masked):  # A weight of 0 would not hide an infinity.
            variables = with_mask(variables, x.mask)
    totals, products, _ = _pairwise(variables, weights)

    lost: Any = statistics.correction_of(arguments["bias"], arguments["ddof"])
    if weights is not None and aweights is not None:
        present = (~mask_of(variables)).astype(weights.dtype)
        lost = lost * _shared_sums(present, weights * aweights) / where(totals == 0, 1, totals)
    is_missing = (totals == 0) | (totals <= lost)
    covariances = products / where(is_missing, 1, totals - lost)
    return (views.squeeze(masked(covariances.astype(dtype), is_missing)),)


def _corrcoef(op: Op, arguments: Arguments) -> Sequence[Any]:
    variables, dtype = statistics.as_variables(*[arguments[name] for name in ("x", "y", "rowvar", "dtype")])
    counts, products, squares = _pairwise(variables, None)

    is_missing = counts < 2
    is_undefined = is_missing | (squares == 0) | (squares.T == 0)
    norms = sqrt(where(is_undefined, 1, squares))  # so that such a pair puts no NaN into the gradients of the others
    coefficients = statistics.correlations(products, norms)
    return (views.squeeze(masked(where(is_undefined, math.nan, coefficients).astype(dtype), is_missing)),)


RULES: dict[str, Rule] = {
    "sort": _sort,
    "argsort": _argsort,
    **dict.fromkeys(("median", "quantile"), _median_or_quantile),
    "histogram": _histogram,
    "bincount": _bincount,
    "cov": _cov,
    "corrcoef": _corrcoef,
}
