"""Tensors built from copies of others."""

import numpy as np

from tests.ops.dtype_rules import INTEGERS, cast, common
from tests.ops.record import EXACT, MATRIX, SCALAR, VECTOR, WHOLES, Invalid, Record, WrongDType, bad_axis, refuses
from tests.ops.records.views import rearranging
from tests.ops.samples import call
from tests.support.arrays import ALL


def _joining(function, cases, refusals):
    def samples(draw, dtype):
        for shapes, options in cases:
            yield call([draw.edgy(shape, dtype) for shape in shapes], **options)
            other = draw.partner(dtype)
            yield call(tuple(draw(shape, other if at % 2 else dtype) for at, shape in enumerate(shapes)), **options)

    def reference(arrays, axis=0):
        return function([cast(x, common(*arrays)) for x in arrays], axis=axis)

    refusals = [
        *refusals,
        refuses(Invalid, "give at least one tensor", []),
        refuses(WrongDType, "no integer dtype holds both", [WHOLES, WHOLES.astype("uint64")]),
    ]
    return Record(ALL, samples, reference, EXACT, refusals)


def _repeat_samples(draw, dtype):
    yield call(draw.edgy((3, 4), dtype), 2, axis=1)
    for shape, count, axis in [((2, 3), 3, None), ((), 2, None), ((2, 3), 0, 0), ((0, 2), 2, -1), ((4,), 1, 0)]:
        yield call(draw(shape, dtype), count, axis=axis)
    for shape, counts, axis in [((3, 4), (4,), -1), ((2, 3), (6,), None), ((3, 2), (1,), 0), ((3,), (), 0)]:
        yield call(draw(shape, dtype), draw(counts, draw.pick(INTEGERS), 0, 3), axis=axis)
    yield call(draw((0, 2), dtype), WHOLES[:0], axis=0)
    yield call(draw((3, 2), dtype), WHOLES * 0, axis=0)


def _diff_samples(draw, dtype):
    yield call(draw.edgy((3, 6), dtype))
    for shape, axis, n in [((5, 2), 0, 2), ((2, 5, 2), -2, 3), ((4,), 0, 0), ((2,), 0, 3), ((0, 3), 1, 1)]:
        yield call(draw(shape, dtype), axis=axis, n=n)
    yield call(draw((2, 3), dtype), prepend=draw((2, 2), dtype))
    yield call(draw((2, 3), dtype), axis=0, n=2, prepend=draw((), dtype), append=draw((1, 3), dtype))


def _pad(x, pad_width, mode="constant", **options):
    return np.pad(x, pad_width, mode, **options) if x.ndim else x


# fmt: off
RECORDS = {
    "concat": _joining(
        np.concatenate,
        [([(2, 3), (1, 3), (3, 3)], {}), ([(2, 3), (2, 1)], {"axis": -1}), ([(2, 3), (), (4,)], {"axis": None}),
         ([(0, 2), (3, 2)], {}), ([(0,), (0,)], {}), ([(3,)], {})],
        [*bad_axis([MATRIX]), refuses(Invalid, "differ outside axis 0", [MATRIX, MATRIX.T]),
         refuses(Invalid, "differ outside axis 0", [MATRIX, VECTOR])],
    ),
    "stack": _joining(
        np.stack,
        [([(2, 3)] * 3, {}), ([(2, 3)] * 2, {"axis": -1}), ([(2, 3)] * 2, {"axis": 1}), ([()] * 3, {}),
         ([(0,)] * 2, {"axis": 1}), ([(3,)], {})],
        [*bad_axis([VECTOR]), refuses(Invalid, "the shapes (3,) and (1,) differ", [VECTOR, VECTOR[:1]])],
    ),
    "repeat": Record(
        ALL, _repeat_samples, lambda x, repeats, axis: np.repeat(x, cast(repeats, int), axis), EXACT,
        [*bad_axis(MATRIX, 2), refuses(Invalid, "repeats is -1", VECTOR, -1),
         refuses(Invalid, "repeats holds -1", VECTOR, WHOLES - 1),
         refuses(WrongDType, "repeats must be integers", VECTOR, VECTOR),
         refuses(Invalid, "does not broadcast to (6,)", MATRIX, WHOLES)],
    ),
    "tile": rearranging(
        np.tile,
        [call((2, 3), (2, 2)), call((2, 3), (3,)), call((3,), (2, 1, 2)), call((), (3,)), call((2,), ()),
         call((2, 3), (0, 2)), call((0, 2), 2)],
        [refuses(Invalid, "negative", VECTOR, (-1,))],
    ),
    "roll": rearranging(
        np.roll,
        [call((3, 4), 1, axis=1), call((3, 4), 5), call((3, 4), (1, -7), axis=(0, -1)), call((3, 4), 2, axis=(0, 1)),
         call((5,), (1, 2), axis=(0, 0)), call((), 1), call((0, 2), 1, axis=0), call((4,), shift=0)],
        [*bad_axis(MATRIX, 1), refuses(Invalid, "differ in length", MATRIX, (1, 2, 3), axis=(0, 1))],
    ),
    "pad": rearranging(
        _pad,
        [call((3, 4), ((1, 0), (2, 3))), call((3,), 2, constant_values=1), call((2, 2), (1, 2), constant_values=True),
         call((0, 2), 1), call((), 1), call((2, 3), 0), call((2, 3), ((1, 2),)), call((2, 3), ((1,), (2,))),
         *[call(shape, width, mode) for mode in ("edge", "reflect", "wrap")
           for shape, width in [((3, 4), ((1, 2), (0, 3))), ((3,), (7, 8)), ((1, 2), 2)]]],
        [refuses(Invalid, "pad_width is -1", VECTOR, -1), refuses(Invalid, "each of the 2 dims", MATRIX, [[1, 1]] * 3),
         refuses(Invalid, "nothing to pad an empty dim with", VECTOR[:0], 1, "edge"),
         refuses(Invalid, "mode is 'mean'", VECTOR, 1, "mean"),
         refuses(Invalid, "does not fit int8", WHOLES.astype("int8"), 1, constant_values=200)],
    ),
    "diff": Record(
        ALL, _diff_samples, np.diff, EXACT,
        [*bad_axis(MATRIX), refuses(Invalid, "n is -1", VECTOR, n=-1),
         refuses(Invalid, "differ outside axis 1", MATRIX, prepend=MATRIX.T, append=SCALAR)],
    ),
}
