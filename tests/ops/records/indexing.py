"""Reading and writing by index, against NumPy."""

import math

import numpy as np

from tests.ops.dtype_rules import BOOL, INTEGERS, NUMERIC, REAL, SIGNED, cast, kind, rounded, wide
from tests.ops.record import (
    COMPLEXES,
    EXACT,
    FLAGS,
    MATRIX,
    SUMMED,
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
from tests.ops.samples import call
from tests.support.arrays import ALL, COMPLEX

_SHAPE = (4, 5, 6)


def _positions(draw, shape, size):
    """Of any integer dtype, with repeats, and negative ones where the dtype has them."""
    return draw(shape, draw.pick(INTEGERS), -size, size - 1)


def _keys(draw, positions):
    """Pairs of a shape and a key for it."""
    s, yes, no = np.s_, np.array(True), np.array(False)

    def at(dim, *shape):
        return positions(draw, shape, _SHAPE[dim])

    def mask(*shape):
        return draw.dense(shape, BOOL)

    two_of_five = np.array([False, True, False, False, True])
    # fmt: off
    keys = [
        s[1:, at(1, 3), ::-2],
        # Basic
        (), s[2,], s[-1, 0], s[1, -2, 3], s[1, 2, 3, ...], s[...,], s[..., 1], s[1, ..., -1], s[None,], s[..., None],
        s[:, None, 2, None], s[1:3,], s[::2, 1::3, ::4], s[::-1,], s[3:0:-2, :, -2::-3], s[-100:100,], s[100:-100:-1,],
        s[3:1,], s[:, 5:], s[-100::-1,], s[::100, ::-100],
        # Integer tensors
        s[at(0, 3),], s[at(0),], s[at(0, 2, 2),], s[at(0, 0),], s[:, at(1, 2, 2)], s[..., at(2, 4)],
        s[at(0, 3), at(1, 3)], s[at(0, 2, 1), at(1, 3)], s[:, at(1, 3), at(2, 3)], s[at(0, 3), :, at(2, 3)],
        s[at(0, 3), at(1, 3), at(2, 3)], s[at(0), at(1), at(2)], s[1, :, at(2, 3)], s[:, 1, at(2, 3)],
        s[at(0, 2), ..., -1], s[at(0, 2), None, at(1, 2)], s[:, at(1, 2), ..., at(2, 2)], s[None, at(0, 2), 1:4],
        s[[2, 0],], s[:, [[1], [-1]], [0, 3]], s[[],],
        # Masks
        s[mask(*_SHAPE),], s[mask(4),], s[mask(4, 5),], s[:, mask(5, 6)], s[..., mask(6)], s[mask(4), 1:, -1],
        s[1, mask(5)], s[np.zeros(_SHAPE, bool),], s[at(0, 2), two_of_five], s[:, two_of_five, at(2, 3, 1)],
        s[yes,], s[no,], s[:, yes, 1], s[at(0, 2), yes], s[[True, False, True, False],],
    ]
    others = [((), ()), ((), s[...,]), ((), s[None,]), ((), s[yes,]), ((), s[no,]), ((0, 3), s[:, 1]),
              ((0, 3), s[:, WHOLES]), ((0, 3), s[mask(0),]), ((3, 0), s[mask(3, 0),]), ((5,), s[-5,])]
    # fmt: on
    return [(_SHAPE, key) for key in keys] + others


def _getitem_samples(draw, dtype):
    yield from (call(draw(shape, dtype, -100, 100), key) for shape, key in _keys(draw, _positions))


def _distinct(draw, shape, size):
    """No position twice, since it is left open which write then wins."""
    chosen = draw.rng.permutation(size)[: math.prod(shape)].reshape(shape)
    return cast(chosen - size * draw.rng.integers(2, size=shape), draw.pick(SIGNED))


def _setitem_samples(draw, dtype):
    for shape, key in _keys(draw, _distinct):
        x = draw(shape, dtype)
        selected, other = np.shape(x[key]), draw.partner(dtype, ALL if dtype in COMPLEX else REAL)
        values = [
            draw(selected, dtype, 5, 100),
            draw(selected, other, 5, 100),
            draw(selected[-1:], dtype, 5, 100),
            draw((), dtype, 5, 100),
            draw((), dtype, 5, 100).item(),
        ]
        yield call(x, key, draw.pick(values))
    yield call(draw((3, 4), dtype), (1,), draw((1, 1, 4), dtype))
    yield call(draw((3, 4), dtype), (np.array([1, 1, 0]),), True)


def _setitem(x, key, value):
    out = x.copy()
    out[key] = cast(value, x.dtype)
    return out


def _bad_keys(*value):
    return [
        refuses(OutOfRange, "index 2 is out of range for dim 0, which has size 2", MATRIX, (2,), *value),
        refuses(OutOfRange, "index -4 is out of range for dim 1", MATRIX, (..., -4), *value),
        refuses(OutOfRange, "3 indices are too many", MATRIX, (0, 0, 0), *value),
        refuses(OutOfRange, "only one ...", MATRIX, (..., ...), *value),
        refuses(OutOfRange, "made of integers or bools, not float64", MATRIX, (VECTOR,), *value),
        refuses(OutOfRange, "a mask of shape (3,) does not fit", MATRIX, (FLAGS,), *value),
        refuses(OutOfRange, "do not broadcast", MATRIX, (WHOLES[:2], WHOLES), *value),
        refuses(Invalid, "step cannot be 0", MATRIX, (slice(None, None, 0),), *value),
        refuses(WrongDType, "must be integers", MATRIX, (slice(0.5),), *value),
        fails(OutOfRange, "index 2 is out of range for dim 0", MATRIX, (WHOLES,), *value),
        fails(OutOfRange, "index -4 is out of range for dim 1", MATRIX, (0, WHOLES - 4), *value),
        fails(OutOfRange, "is out of range", VECTOR, (np.array([2**64 - 1], "uint64"),), *value),
        fails(OutOfRange, "do not broadcast", MATRIX, (FLAGS[:2], WHOLES), *value),
    ]


def _take_samples(draw, dtype):
    for shape, picked, axis in [((3, 4), (5,), 1), ((3, 4), (2, 2), -2), ((3, 4), (), 0), ((2, 3, 2), (0,), 1)]:
        yield call(draw.edgy(shape, dtype), _positions(draw, picked, shape[axis]), axis=axis)
    yield call(draw((3, 4), dtype), _positions(draw, (5,), 12))
    yield call(draw((0, 3), dtype), WHOLES, axis=1)
    for shape, count, axis in [((9,), 300_000, 0), ((3, 4, 5), 20_000, 1), ((3, 4, 5), 30_000, 2)]:  # for threads
        yield call(draw(shape, dtype), _positions(draw, (count,), shape[axis]), axis=axis)


def _take_along_samples(draw, dtype):
    cases = [((3, 4), (3, 6), 1), ((3, 4), (2, 4), 0), ((2, 3, 4), (1, 2, 4), -2), ((1, 4), (3, 2), 1)]
    for shape, picked, axis in [*cases, ((3, 4), (3, 0), 1), ((0, 4), (0, 2), 1)]:
        yield call(draw.edgy(shape, dtype), _positions(draw, picked, shape[axis]), axis=axis)
    yield call(draw((5,), dtype), _positions(draw, (7,), 5))


def _scatter_add_samples(draw, dtype):
    cases = [((3, 4), 0, (9, 4)), ((3, 4), -1, (2, 7)), ((2, 3, 2), 1, (2, 5, 1)), ((4,), 0, (20,)), ((3,), 0, (0,))]
    for shape, dim, placed in cases:
        x, index = draw(shape, dtype), _positions(draw, placed, shape[dim])
        lower = draw.pick([other for other in ALL if kind(other) <= kind(dtype)])
        yield from (call(x, dim, index, src) for src in (draw(placed, dtype), draw(placed[-1:], lower, 0, 4), 2))
    yield call(np.zeros(2, dtype), 0, np.zeros(3000, int), 1)  # more than half precision counts to


def _scatter_add(x, dim, index, src):
    out, src = wide(x).copy(), np.broadcast_to(wide(cast(src, x.dtype)), index.shape)
    for at in np.ndindex(index.shape):
        target = list(at)
        target[dim] = int(index[at])
        out[tuple(target)] += src[at]
    return rounded(out, x.dtype)


RECORDS = {
    "getitem": Record(ALL, _getitem_samples, lambda x, key: x[key], EXACT, _bad_keys()),
    "setitem": Record(
        ALL,
        _setitem_samples,
        _setitem,
        refusals=[
            *_bad_keys(0),
            refuses(Invalid, "value has shape (2,), which does not broadcast to (3,)", MATRIX, (0,), VECTOR[:2]),
            refuses(WrongDType, "would drop the imaginary parts", MATRIX, (0,), COMPLEXES),
            refuses(Invalid, "value is inf, which does not fit int64", WHOLES, (0,), np.inf),
            fails(Invalid, "does not broadcast to (3,)", VECTOR, (FLAGS,), VECTOR[:2]),
        ],
    ),
    "take": Record(
        ALL,
        _take_samples,
        lambda x, indices, axis=None: np.take(x, cast(indices, int), axis),
        refusals=[
            *bad_axis(MATRIX, WHOLES),
            refuses(WrongDType, "indices must be integers, not bool", VECTOR, FLAGS),
            fails(OutOfRange, "index 3 is out of range", VECTOR, WHOLES + 1),
        ],
    ),
    "take_along_axis": Record(
        ALL,
        _take_along_samples,
        lambda x, indices, axis=-1: np.take_along_axis(x, cast(indices, int), axis),
        refusals=[
            *bad_axis(MATRIX, WHOLES[None]),
            refuses(WrongDType, "indices must be integers", VECTOR, VECTOR),
            refuses(Invalid, "needs the 2 dims of x", MATRIX, WHOLES),
            fails(OutOfRange, "index -4 is out of range", VECTOR, WHOLES - 4),
        ],
    ),
    "scatter_add": Record(
        NUMERIC,
        _scatter_add_samples,
        _scatter_add,
        SUMMED,
        [
            refuses(OutOfRange, "1 is out of range", VECTOR, 1, WHOLES, 1),
            refuses(WrongDType, "index must be integers", VECTOR, 0, VECTOR, 1),
            refuses(WrongDType, "x is bool", FLAGS, 0, WHOLES, True),
            refuses(WrongDType, "src is float64, which x, of int64, cannot hold", WHOLES, 0, WHOLES, VECTOR),
            refuses(WrongDType, "src is a float", WHOLES, 0, WHOLES, 0.5),
            refuses(Invalid, "must fit (2, 3) in every dim but 1", MATRIX, 1, WHOLES[:, None].copy(), 1),
            refuses(Invalid, "does not broadcast to (3,)", VECTOR, 0, WHOLES, MATRIX),
            fails(OutOfRange, "index 3 is out of range", VECTOR, 0, WHOLES + 1, 1),
        ],
    ),
}
