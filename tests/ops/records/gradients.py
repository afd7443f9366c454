"""The ops that start, cut and read a tape. The derivatives themselves have their own tests."""

import numpy as np

from tensord.spec.ops import OPS
from tests.ops.record import MATRIX, SCALAR, VECTOR, WHOLES, Invalid, Record, WrongDType, refuses
from tests.ops.records.casts import any_tensors
from tests.ops.samples import SHAPES, call
from tests.support.arrays import ALL, FLOATING

_track = OPS["track"].function


def _grad(y, wrt, **options):
    """Of `y`, with respect to itself and to the rest of `wrt`, on which it does not depend."""
    y, *others = (_track(x) if x.dtype in FLOATING else x for x in (y, *wrt[1:]))
    return OPS["grad"].function(y, [y, *others][: len(wrt)], **options)


def _grad_samples(draw, dtype):
    for shape in SHAPES:
        y = draw(shape, dtype)
        yield call(y, [y, draw((2, 3), dtype)], cotangent=draw(shape, dtype))
    yield call(y := draw((), dtype), [y])


RECORDS = {
    "grad": Record(
        FLOATING,
        _grad_samples,
        lambda y, wrt, cotangent=None: [
            np.ones_like(y) if cotangent is None else cotangent,
            *map(np.zeros_like, wrt[1:]),
        ],
        refusals=[
            refuses(Invalid, "must be one number", VECTOR, [VECTOR]),
            refuses(Invalid, "cotangent has shape (2, 3)", VECTOR, [VECTOR], cotangent=MATRIX),
            refuses(Invalid, "wrt is empty", SCALAR, []),
            refuses(WrongDType, "wrt[1] is int64", SCALAR, [SCALAR, WHOLES]),
        ],
        function=_grad,
    ),
    "track": Record(
        FLOATING, any_tensors, lambda x: x, refusals=[refuses(WrongDType, "x is int64", WHOLES)], function=_track
    ),
    "stop_gradient": Record(ALL, any_tensors, lambda x: x),
}
