"""Plain loops that define the windows, the recurrences and the groups."""

import itertools
import math
from fractions import Fraction

import numpy as np

from tests.support.arrays import WHOLE


def histories(shape, dim, reset=None, by=None):
    """Yield each element's index, and the indices of the elements of its segment and group up to it.

    An element whose key is missing or NaN is left out.
    """
    dim = dim % len(shape)
    resets = np.broadcast_to(False if reset is None else np.ma.filled(reset, False), shape)
    keys = [0] * shape[dim] if by is None else np.ma.array(by).tolist()
    for line in np.ndindex(*shape[:dim], *shape[dim + 1 :]):
        seen = {}
        for position, key in enumerate(keys):
            if key is not None and key == key:
                at = (*line[:dim], position, *line[dim:])
                seen[key] = [at] if resets[at] else [*seen.get(key, ()), at]
                yield at, seen[key]


def _blank(shape, dtype):
    """Return a result that is missing everywhere, with zeros under its mask."""
    return np.ma.array(np.zeros(shape, dtype), mask=np.ones(shape, bool), shrink=False)


def _rounded(value, dtype):
    if dtype in WHOLE:
        return np.array(int(value) % 2**64, np.uint64).astype(dtype)
    with np.errstate(over="ignore"):
        return np.array(float(value)).astype(dtype)


def _exact(values):
    """Return finite values as fractions, in which nothing is rounded. Infinities and NaNs keep them floats."""
    return list(map(Fraction, values)) if all(map(math.isfinite, values)) else list(map(float, values))


def _number(x, at):
    return np.ma.getdata(x)[at].item()


def _variance(values, weights, divisor):
    mean = sum(w * v for w, v in zip(weights, values, strict=True)) / sum(weights)
    return sum(w * (v - mean) * (v - mean) for w, v in zip(weights, values, strict=True)) / divisor


def result_dtype(statistic, dtype):
    if statistic in ("min", "max") or dtype not in WHOLE or (statistic == "sum" and dtype == np.uint64):
        return dtype
    return np.dtype(np.int64 if statistic == "sum" else np.float64)


def rolling(statistic, x, window, dim, *, min_periods=None, correction=1, reset=None, by=None):
    """Return the masked values, and for an extreme also the indices."""
    dtype, is_missing = result_dtype(statistic, x.dtype), np.ma.getmaskarray(x)
    out, indices = _blank(x.shape, dtype), _blank(x.shape, np.int64)
    for at, history in histories(x.shape, dim, reset, by):
        present = [where for where in history[-window:] if not is_missing[where]]
        values, count = [_number(x, where) for where in present], len(present)
        if count < (window if min_periods is None else min_periods):
            continue
        if statistic == "sum":
            out[at] = _rounded(sum(_exact(values)), dtype)
        elif statistic == "mean" and count:
            out[at] = _rounded(sum(_exact(values)) / count, dtype)
        elif statistic in ("var", "std") and count > correction:
            variance = _variance(_exact(values), [1] * count, count - Fraction(correction))
            out[at] = _rounded(math.sqrt(variance) if statistic == "std" else variance, dtype)
        elif statistic in ("min", "max") and count:
            best = (min if statistic == "min" else max)(values)
            winners = [where for where, value in zip(present, values, strict=True) if value != value]
            winners = winners or [where for where, value in zip(present, values, strict=True) if value == best]
            out[at], indices[at] = np.ma.getdata(x)[winners[-1]], winners[-1][dim]
    return [out, indices] if statistic in ("min", "max") else [out]


def _weights(ages, alpha, adjust):
    """Return the weights of the values that came so many steps ago, from the oldest on."""
    if adjust:
        return [(1 - alpha) ** (age - ages[-1]) for age in ages]
    weights = [1.0]
    for earlier, later in itertools.pairwise(ages):
        kept = (1 - alpha) ** (earlier - later)
        weights = [weight / (kept + alpha) for weight in (*[kept * weight for weight in weights], alpha)]
    return weights


def ewm(statistic, x, dim, *, alpha=None, span=None, half_life=None, adjust=True, reset=None, by=None):
    alpha = alpha or (2 / (span + 1) if span else 1 - 0.5 ** (1 / half_life))
    dtype, is_missing = result_dtype(statistic, x.dtype), np.ma.getmaskarray(x)
    out = _blank(x.shape, dtype)
    for at, history in histories(x.shape, dim, reset, by):
        present = [(age, where) for age, where in enumerate(reversed(history)) if not is_missing[where]][::-1]
        weighted = zip(_weights([age for age, _ in present], alpha, adjust), present, strict=False)
        pairs = [(Fraction(weight), _number(x, where)) for weight, (_, where) in weighted if weight]
        weights, values = [weight for weight, _ in pairs], _exact([value for _, value in pairs])
        if statistic == "mean" and pairs:
            out[at] = _rounded(sum(w * v for w, v in zip(weights, values, strict=True)) / sum(weights), dtype)
        elif statistic != "mean" and len(pairs) > 1:
            variance = _variance(values, weights, sum(weights) - sum(w * w for w in weights) / sum(weights))
            out[at] = _rounded(math.sqrt(variance) if statistic == "std" else variance, dtype)
    return out


def forward_fill(x, dim, *, limit=None, reset=None, by=None):
    out, is_missing = _blank(x.shape, x.dtype), np.ma.getmaskarray(x)
    for at, history in histories(x.shape, dim, reset, by):
        if sources := [where for where in history[-(limit or len(history)) - 1 :] if not is_missing[where]]:
            out[at] = np.ma.getdata(x)[sources[-1]]
    return out


def linear_scan(a, b, dim, *, reverse=False, reset=None):
    """Return the result in double precision."""
    shape = np.broadcast_shapes(np.shape(a), np.shape(b))
    wide = complex if np.iscomplexobj(a) or np.iscomplexobj(b) else float
    is_missing = np.ma.getmaskarray(a) | np.ma.getmaskarray(b)
    arrays = [np.ma.getdata(a).astype(wide), np.ma.getdata(b).astype(wide), is_missing, reset is not None and reset]
    out = np.zeros(shape, wide)
    a, b, skips, resets, rows = (
        np.moveaxis(array, dim, 0)[:: -1 if reverse else 1] for array in (*np.broadcast_arrays(*arrays), out)
    )
    h = 0
    with np.errstate(all="ignore"):
        for t in range(len(rows)):
            factor, term = np.where(skips[t], 1, a[t]), np.where(skips[t], 0, b[t])
            rows[t] = h = np.where(resets[t] | (t == 0), term, factor * h + term)
    return np.ma.array(out, mask=np.broadcast_to(is_missing, shape), shrink=False)
