"""Lists of dtypes, conversions to and from PyTorch, and the scans' samples and reference results."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import torch

import tensord as td

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
WHOLE = [np.dtype(name) for name in ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")]
FLOATING = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
ALL = WHOLE + FLOATING + COMPLEX


def to_torch(array):
    array = np.array(array, order="C")
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_torch(tensor):
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def cast(array, dtype):
    """Cast an array as PyTorch does."""
    return from_torch(to_torch(array).to(getattr(torch, np.dtype(dtype).name)))


def _flipped(scan, x, dim, reverse=False, dtype=None):
    """Run a reference scan. With `reverse`, flip the input and the results, and index into the original."""
    if not reverse or not x.ndim:
        return scan(x, dim, dtype)
    values, *indices = (np.flip(result, dim) for result in scan(np.flip(x, dim), dim, dtype))
    return [values, *[x.shape[dim] - 1 - found for found in indices]]


def _extreme(op, x, dim, dtype):
    x = x if dtype is None else cast(x, dtype)
    if x.dtype.kind != "u" or x.dtype == np.uint8:
        values, indices = map(from_torch, getattr(torch, op)(to_torch(x), dim))
        return [values, indices]
    # PyTorch has no scans of the wider unsigned dtypes.
    wins = operator.le if op == "cummin" else operator.ge
    values, indices = np.empty_like(x), np.empty(x.shape, np.int64)
    lines = [np.moveaxis(np.atleast_1d(array), dim, -1) for array in (x, values, indices)]
    for line in np.ndindex(lines[0].shape[:-1]):
        pairs = [(value, at) for at, value in enumerate(lines[0][line].tolist())]
        best = list(itertools.accumulate(pairs, lambda old, new: new if wins(new[0], old[0]) else old))
        lines[1][line], lines[2][line] = [value for value, _ in best], [at for _, at in best]
    return [values, indices]


def _fold(op, x, dim, dtype):
    if dtype is None:
        whole = np.float64 if op == "logcumsumexp" else np.uint64 if x.dtype == np.uint64 else np.int64
        dtype = whole if x.dtype in WHOLE else x.dtype
    dtype = np.dtype(dtype)
    wide = np.int64 if dtype in WHOLE else np.float64 if dtype in FLOATING else np.complex128
    terms = cast(cast(x, dtype), wide)
    result = from_torch(getattr(torch, op)(to_torch(terms), dim))
    if op == "logcumsumexp" and np.isnan(result).any() and np.isfinite(terms).all():
        result = _complex_logcumsumexp(terms, dim)
    return [cast(result, dtype)]


def _complex_logcumsumexp(x, dim):
    """A plain loop for finite terms. PyTorch gives NaN if one term is about e^707 times smaller than the sum."""
    rows = np.moveaxis(x, dim, 0).copy()
    for t in range(1, len(rows)):
        is_rising = rows[t].real > rows[t - 1].real
        low, high = np.where(is_rising, rows[t - 1], rows[t]), np.where(is_rising, rows[t], rows[t - 1])
        with np.errstate(under="ignore"):
            rows[t] = high + np.log(1 + np.exp(low - high))
    return np.moveaxis(rows, 0, dim)


def _assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(np.array(a, order="C").reshape(-1).view(np.uint8) for a in (got, expected)))


def _assert_equal(got, expected):
    """Compare the bits of two arrays, but take any two NaNs as equal."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.dtype in COMPLEX:  # PyTorch's products may be fused, which rounds otherwise
        return _assert_close(got, expected)
    with np.errstate(invalid="ignore"):
        return _assert_same_bits(*(np.where(a != a, np.array(77).astype(a.dtype), a) for a in (got, expected)))


def _assert_close(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    tolerance = max(2 * float(ml_dtypes.finfo(got.dtype).eps), 1e-11)
    np.testing.assert_allclose(*(a.astype(np.complex128) for a in (got, expected)), rtol=tolerance, atol=1e-11)


def _any_values(rng, shape, dtype, dim):
    """Draw values with ties, new extremes, the dtype's limits, signed zeros, infinities or NaNs with payloads."""
    style = rng.choice(["ties", "walk", "falling", "rising", "bits", "special"])
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < rng.choice([0.02, 0.5, 0.98]))
    if style == "bits" and dtype not in COMPLEX:
        return rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)
    if style == "special" and dtype in FLOATING:
        odds = [0.3, 0.3, 0.15, 0.15, 0.03, 0.06, 0.01]
        return np.asarray(rng.choice([0.0, -0.0, np.inf, -np.inf, 1.0, -1.5, np.nan], shape, p=odds)).astype(dtype)
    steps = rng.integers(-2, 3, shape) + {"falling": -2, "rising": 2}.get(style, 0)
    data = np.asarray(steps if style == "ties" or not shape else steps.cumsum(dim))
    if dtype in WHOLE:
        return data.astype(dtype)
    return np.asarray(data * 0.37 + (1j * rng.random(shape) if dtype in COMPLEX else 0)).astype(dtype)


def _factors(rng, shape, dtype, dim):
    """Draw values whose long products mostly stay in range."""
    if dtype in COMPLEX:
        return np.asarray(np.exp(1j * rng.random(shape))).astype(dtype)
    if dtype == np.bool_ or rng.random() < 0.2:
        return _any_values(rng, shape, dtype, dim)
    odd = rng.choice([1, 3, -1, 5], shape)
    return np.asarray(odd if dtype in WHOLE else np.sign(odd) * rng.uniform(0.99, 1.01, shape)).astype(dtype)


@dataclass
class Record:
    """What the scan tests know about one scan. tests/ops/records has the records of all ops."""

    dtypes: list
    sample: Callable
    reference: Callable
    assert_matches: Callable
    refusals: list  # of (arguments, error, part of its message)


_BAD_DIMS = [
    ({"x": np.zeros((4, 3)), "dim": 2}, td.OutOfRangeError, r"dim 2 is out of range for shape \(4, 3\); use -2 to 1"),
    ({"x": np.zeros((1, 0)), "dim": -3}, td.OutOfRangeError, "dim -3 is out of range"),
    ({"x": np.zeros(()), "dim": 1}, td.OutOfRangeError, "use -1 to 0"),
    ({"x": np.zeros(2, complex), "dim": 0, "dtype": "float64"}, td.DTypeError, "imaginary"),
]
_UNORDERED = [
    ({"x": np.zeros(0, complex), "dim": 0}, td.DTypeError, "x is complex128, and complex numbers have no order"),
    ({"x": np.zeros(2), "dim": 0, "dtype": "complex64"}, td.DTypeError, "dtype is complex64"),
]
_NO_BOOL = [({"x": np.zeros(2), "dim": 0, "dtype": "bool"}, td.DTypeError, "bool has no arithmetic")]
_NO_WHOLE = [({"x": np.zeros(2), "dim": 0, "dtype": "int32"}, td.DTypeError, "int32 cannot hold a logarithm")]


def _scan(op, scan, dtypes, sample, assert_matches, refusals):
    return op, Record(dtypes, sample, partial(_flipped, partial(scan, op)), assert_matches, _BAD_DIMS + refusals)


RECORDS = dict(
    [
        _scan("cummin", _extreme, WHOLE + FLOATING, _any_values, _assert_same_bits, _UNORDERED),
        _scan("cummax", _extreme, WHOLE + FLOATING, _any_values, _assert_same_bits, _UNORDERED),
        _scan("cumsum", _fold, ALL, _any_values, _assert_equal, _NO_BOOL),
        _scan("cumprod", _fold, ALL, _factors, _assert_equal, _NO_BOOL),
        _scan("logcumsumexp", _fold, ALL, _any_values, _assert_close, _NO_WHOLE),
    ]
)


def assert_right(op, results, x, **arguments):
    """Check a scan's results against PyTorch's."""
    record = RECORDS[op]
    for got, expected in zip(results, record.reference(x, **arguments), strict=True):
        (_assert_same_bits if expected.dtype in WHOLE else record.assert_matches)(got, expected)


def assert_right_in_any_order(op, results, x, **arguments):
    """Check the results of a backend that combines floats in another order, to the bound in docs/guides/gpu.md."""
    [expected, *_] = RECORDS[op].reference(x, **arguments)
    if op in ("cummin", "cummax") or expected.dtype in WHOLE:
        return assert_right(op, results, x, **arguments)
    [got] = results
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    dtype, limits = expected.dtype, ml_dtypes.finfo(expected.dtype)

    def running(ufunc, values):
        scan = lambda array, dim, _: [ufunc.accumulate(array, dim) if array.ndim else array]  # noqa: E731
        return _flipped(scan, np.asarray(values), arguments["dim"], arguments.get("reverse", False))[0]

    with np.errstate(all="ignore"):
        got, expected = (a.astype(np.complex128) for a in (got, expected))
        sizes = np.abs(cast(x, dtype).astype(np.complex128))
        sizes = np.where(np.isfinite(sizes), sizes, 0)
        if op == "cumprod":  # once the CPU's own accumulator leaves the normal range, the two may part
            scale = np.abs(expected)
            in_range = running(np.maximum, np.abs(running(np.add, np.log2(np.where(sizes, sizes, 1))))) < 1020
        else:
            scale = running(np.add, sizes) if op == "cumsum" else 1 + np.abs(expected)
            in_range = np.isfinite(scale) | (op != "cumsum")
        rounding = float(limits.eps) * np.abs(expected) + float(limits.smallest_subnormal)
        bound = rounding + running(np.add, np.ones(x.shape)) * 2.0**-50 * scale
        is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        is_near = np.isfinite(expected) & (np.abs(got - expected) <= bound)
    wrong = in_range & ~is_same & ~is_near
    assert not wrong.any(), (np.argwhere(wrong)[:3], got[wrong][:3], expected[wrong][:3])
    return None
