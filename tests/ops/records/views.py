"""The same elements in another arrangement."""

import numpy as np

from tests.ops.record import EXACT, MATRIX, SCALAR, VECTOR, Invalid, OutOfRange, Record, bad_axis, refuses
from tests.ops.samples import BROADCASTS, call
from tests.support.arrays import ALL


def rearranging(reference, cases, refusals=()):
    """An op that only moves elements. Each case is a call, with a shape in place of its tensor."""

    def samples(draw, dtype):
        for position, ((shape, *args), kwargs) in enumerate(cases):
            yield call((draw if position else draw.edgy)(shape, dtype), *args, **kwargs)

    return Record(ALL, samples, reference, EXACT, refusals)


def _broadcast_samples(draw, dtype):
    yield from (call(draw(left, dtype), draw(right, draw.partner(dtype))) for left, right in BROADCASTS)
    yield call(draw((2,), dtype))
    yield call(draw((2, 1, 1), dtype), draw((3, 1), dtype), draw((4,), dtype))


# fmt: off
RECORDS = {
    "reshape": rearranging(
        lambda x, shape, copy=None: x.reshape(shape),
        [call((2, 3, 4), (4, -1)), call((2, 3, 4), (2, 12)), call((4, 6), (2, 2, 3, 2)), call((3, 4), -1),
         call((), (1, 1)), call((1, 1), ()), call((0, 3), (3, 0, 2)), call((0, 3), (-1, 2)),
         call((3, 4), shape=[4, 3], copy=True), call((6,), (2, 3), copy=False)],
        [refuses(Invalid, "the 6 elements of shape (2, 3) do not fill (4, -1)", MATRIX, (4, -1)),
         refuses(Invalid, "negative size", MATRIX, (-1, -1)),
         refuses(Invalid, "-1 could be any size", MATRIX[:0], (0, -1)),
         refuses(Invalid, "without a copy", np.broadcast_to(VECTOR, (2, 3)), 6, copy=False)],
    ),
    "permute_dims": rearranging(
        np.transpose,
        [call((2, 3, 4), (2, 0, 1)), call((2, 3), (-1, 0)), call((), ()), call((3,), (0,)), call((2, 0, 3), [1, 2, 0]),
         call((2, 3, 1, 2), axes=(0, 3, 2, 1))],
        [refuses(Invalid, "must name each of the 2 dims", MATRIX, (0,)), refuses(Invalid, "twice", MATRIX, (0, -2)),
         refuses(OutOfRange, "axis 2 is out of range", MATRIX, (0, 2))],
    ),
    "broadcast_to": rearranging(
        np.broadcast_to,
        [call((3, 1), (2, 3, 4)), call((), (2, 2)), call((), ()), call((1,), 0), call((3,), (0, 3)),
         call((2, 3), shape=(2, 3))],
        [refuses(Invalid, "does not broadcast to (3,)", MATRIX, (3,)),
         refuses(Invalid, "does not broadcast to (1,)", VECTOR, 1), refuses(Invalid, "negative", VECTOR, (-1, 3))],
    ),
    "contiguous": rearranging(
        lambda x, memory_format=None: x,
        [call((2, 3, 4)), call(()), call((0, 3)), call((2, 3, 4, 2), memory_format="channels_last"),
         call((2, 3, 1, 2, 2), memory_format="channels_last_3d"), call((2, 0, 1, 2), memory_format="channels_last")],
        [refuses(Invalid, "channels_last is for a tensor of 4 dims", MATRIX, memory_format="channels_last"),
         refuses(Invalid, "memory_format is 'fortran'", MATRIX, memory_format="fortran")],
    ),
    "broadcast_arrays": Record(
        ALL, _broadcast_samples, np.broadcast_arrays, EXACT, [refuses(Invalid, "do not broadcast", MATRIX, VECTOR[:2])]
    ),
    "expand_dims": rearranging(
        lambda x, axis=0: np.expand_dims(x, axis),
        [call((2, 3), 1), call((2, 3)), call((2, 3), axis=-1), call((), 0), call((2, 3), (0, -1, 2)), call((0,), -2)],
        [*bad_axis(VECTOR), refuses(Invalid, "twice", VECTOR, (0, -3))],
    ),
    "squeeze": rearranging(
        np.squeeze,
        [call((2, 1, 3), 1), call((1, 3, 1)), call((1, 3, 1), axis=(0, -1)), call((1,), -1), call((0, 1), 1), call(()),
         call((1, 2), ())],
        [*bad_axis(MATRIX), refuses(Invalid, "is not of size 1", MATRIX, 0),
         refuses(Invalid, "is not of size 1", MATRIX[:0], 0)],
    ),
    "flip": rearranging(
        np.flip,
        [call((3, 4), axis=1), call((2, 3, 4)), call((2, 3, 4), axis=(0, -1)), call(()), call((0, 2), axis=0),
         call((3,), axis=())],
        [*bad_axis(MATRIX), refuses(Invalid, "twice", MATRIX, axis=(1, -1))],
    ),
    "moveaxis": rearranging(
        np.moveaxis,
        [call((2, 3, 4), 0, -1), call((2, 3, 4), -1, 1), call((2, 3, 4, 1), (0, 1), (-1, 0)), call((0, 2), 0, 1),
         call((), (), ())],
        [refuses(Invalid, "differ in length", MATRIX, (0, 1), 0), refuses(OutOfRange, "axis 2", MATRIX, 0, 2)],
    ),
    "matrix_transpose": rearranging(
        np.matrix_transpose,
        [call((3, 4)), call((2, 3, 4)), call((0, 2)), call((1, 1))],
        [refuses(Invalid, "a matrix needs two dims", VECTOR)],
    ),
    "unstack": rearranging(
        np.unstack,
        [call((2, 4)), call((2, 3, 2), axis=-2), call((2,)), call((1, 3)), call((0, 3)), call((0, 2), axis=1)],
        [*bad_axis(MATRIX), refuses(OutOfRange, "it has no axes", SCALAR)],
    ),
}
