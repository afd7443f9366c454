"""Sorting, searching and sets, against Python's own `sorted`, `bisect` and `==`."""

import bisect

import numpy as np

from tests.ops.dtype_rules import INT64, INTEGERS, REAL, cast, common, wide
from tests.ops.record import (
    COMPLEXES,
    EQUAL,
    MATRIX,
    SCALAR,
    VECTOR,
    WHOLES,
    Invalid,
    OutOfRange,
    Record,
    WrongDType,
    bad_axis,
    fails,
    refuses,
)
from tests.ops.samples import SHAPES, call
from tests.support.arrays import ALL, COMPLEX, FLOATING

_LINES = [((4, 20), -1), ((9, 3), 0), ((2, 6, 3), -2), ((300,), 0), ((0, 3), 0), ((0, 3), 1), ((1,), 0)]


def _rank(value):
    """NaN is the largest, and complex numbers go by their real parts first."""
    return (1, 0, 0) if value != value else (0, value.real, value.imag)


def _argsort(x, axis=-1, descending=False, stable=True):
    lines = np.moveaxis(wide(x), axis, -1)
    order = np.empty(lines.shape, INT64)
    for at in np.ndindex(lines.shape[:-1]):
        ranks = [_rank(value) for value in lines[at].tolist()]
        order[at] = sorted(range(len(ranks)), key=ranks.__getitem__, reverse=descending)
    return np.moveaxis(order, -1, axis)


def _sort(x, axis=-1, **options):
    return np.take_along_axis(x, _argsort(x, axis, **options), axis)


def _sort_samples(draw, dtype):
    for shape, axis in _LINES:
        yield from (call(draw.edgy(shape, dtype), axis=axis, descending=flag) for flag in (True, False))
    distinct = cast(draw.rng.permutation(2 if dtype.kind == "b" else 50), dtype)
    yield from (call(distinct), call(distinct, stable=False), call(distinct, stable=False, descending=True))


def _topk_samples(draw, dtype):
    for shape, axis in _LINES:
        yield call(draw.edgy(shape, dtype), min(shape[axis], 5), axis=axis)
        yield call(draw.edgy(shape, dtype), k=shape[axis] // 2, axis=axis, largest=False)


def _topk(x, k, axis, largest=True):
    indices = _argsort(x, axis, largest).take(np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _searchsorted_samples(draw, dtype):
    for side in ("left", "right"):
        x = draw.edgy((12,), dtype)
        yield call(_sort(x), draw.edgy((3, 7), dtype), side=side)
        yield call(x, draw.edgy((9,), dtype), side=side, sorter=cast(_argsort(x), draw.pick(INTEGERS)))
        yield call(_sort(draw((9,), dtype)), draw((6,), draw.partner(dtype, REAL)), side=side)
    yield from (call(_sort(draw((9,), dtype)), x2) for x2 in (1, 0.5, -1000, draw((), dtype), draw((0, 2), dtype)))
    yield call(draw((0,), dtype), draw((3,), dtype))


def _compared(*operands):
    """As lists of Python's numbers. An integer is compared as it is, whether or not the dtype holds it."""
    dtype = common(*operands)
    return [(np.asarray(x) if dtype in INTEGERS else wide(cast(x, dtype))).ravel().tolist() for x in operands]


def _searchsorted(x1, x2, side="left", sorter=None):
    line, sought = _compared(x1 if sorter is None else x1[sorter], x2)
    find = getattr(bisect, f"bisect_{side}")
    return cast([find(line, _rank(value), key=_rank) for value in sought], INT64).reshape(np.shape(x2))


def _isin_samples(draw, dtype):
    yield call(_with_repeats(draw, (4, 6), dtype), _with_repeats(draw, (4,), dtype))
    yield call(_with_repeats(draw, (30,), dtype), _with_repeats(draw, (5, 8), dtype), invert=True)
    yield call(cast(draw((9,), INT64, 0, 5), dtype), cast(draw((3,), INT64, 0, 5), draw.partner(dtype)))
    for x1, x2 in [((), (5,)), ((3,), ()), ((0, 2), (3,)), ((3,), (0,))]:
        yield call(draw(x1, dtype), draw(x2, dtype))
    whole = cast(draw((9,), INT64, 0, 2), dtype)
    yield from (call(whole, 1), call(1, whole, invert=True), call(whole, 0.5), call(whole, -1000))


def _isin(x1, x2, invert=False):
    sought, among = _compared(x1, x2)
    return cast([any(a == b for b in among) != invert for a in sought], bool).reshape(np.shape(x1))


def _with_repeats(draw, shape, dtype):
    if dtype in COMPLEX:  # the order of complex NaNs is left open
        return draw.among(np.array([0, 1, 1j, -1j, 1 + 1j, -2 + 3j], dtype), shape)
    return draw.edgy(shape, dtype)


def _unique(*fields):
    def samples(draw, dtype):
        for shape in [(5, 8), *SHAPES]:
            x = _with_repeats(draw, shape, dtype)
            if "inverse" in fields and dtype in FLOATING:  # which NaN is which is left open
                x.flat[np.flatnonzero(np.isnan(x))[1:]] = 1
            yield call(x)
        yield call(draw((3, 4), dtype))

    def reference(x):
        flat, groups = wide(x).ravel().tolist(), {}
        for at, value in enumerate(flat):
            groups.setdefault((*_rank(value), at if value != value else 0), []).append(at)
        groups = [groups[key] for key in sorted(groups)]
        indices, inverse = cast([group[0] for group in groups], INT64), np.empty(x.size, INT64)
        for position, group in enumerate(groups):
            inverse[group] = position
        found = {"indices": indices, "inverse": inverse.reshape(x.shape), "counts": cast([*map(len, groups)], INT64)}
        return [x.ravel()[indices], *[found[field] for field in fields]]

    return Record(ALL, samples, reference, EQUAL)


def _nonzero_samples(draw, dtype):
    yield from (call(draw.edgy(shape, dtype)) for shape in [(5, 8), *SHAPES] if shape)
    yield call(np.zeros((2, 3), dtype))


def _unsortable(*k):
    return [
        *bad_axis(MATRIX, *k),
        refuses(WrongDType, "has no order", COMPLEXES, *k),
        refuses(OutOfRange, "it has no axes", SCALAR, *k),
    ]


RECORDS = {
    "sort": Record(REAL, _sort_samples, _sort, EQUAL, _unsortable()),
    "argsort": Record(REAL, _sort_samples, _argsort, EQUAL, _unsortable()),
    "topk": Record(
        REAL,
        _topk_samples,
        _topk,
        refusals=[*_unsortable(1), *[refuses(Invalid, f"k is {k}; use 0 to 3", VECTOR, k) for k in (-1, 4)]],
    ),
    "searchsorted": Record(
        REAL,
        _searchsorted_samples,
        _searchsorted,
        refusals=[
            refuses(Invalid, "must be a vector", MATRIX, 1),
            refuses(WrongDType, "has no order", VECTOR, COMPLEXES),
            refuses(Invalid, "should be 'left' or 'right'", VECTOR, 1, side="middle"),
            refuses(WrongDType, "sorter must be integers", VECTOR, 1, sorter=VECTOR),
            refuses(Invalid, "sorter has shape (2,)", VECTOR, 1, sorter=WHOLES[:2]),
            fails(OutOfRange, "index 3 is out of range", VECTOR, 1, sorter=WHOLES + 1),
        ],
    ),
    "isin": Record(
        ALL,
        _isin_samples,
        _isin,
    ),
    "nonzero": Record(
        ALL, _nonzero_samples, lambda x: np.nonzero(wide(x)), refusals=[refuses(Invalid, "x is 0-d", SCALAR)]
    ),
    "unique_values": _unique(),
    "unique_counts": _unique("counts"),
    "unique_inverse": _unique("inverse"),
    "unique_all": _unique("indices", "inverse", "counts"),
}
