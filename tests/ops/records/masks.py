"""The ways into and out of masked tensors. A sample's masked operand is a `numpy.ma` array."""

import numpy as np

from tests.ops.dtype_rules import BOOL
from tests.ops.record import COMPLEXES, FLAGS, MATRIX, VECTOR, WHOLES, Invalid, Record, WrongDType, refuses
from tests.ops.samples import SHAPES, call
from tests.support.arrays import ALL


def _masked(x, mask):
    return np.ma.array(x, mask=np.broadcast_to(mask, x.shape).copy(), shrink=False, fill_value=x.dtype.type(0))


def _tensors(draw, dtype):
    yield call(_masked(draw.edgy((4, 6), dtype), draw.dense((4, 6), BOOL)))
    yield from (call(draw.edgy(shape, dtype)) for shape in SHAPES)


def _with_mask_samples(draw, dtype):
    for (x,), _ in _tensors(draw, dtype):
        yield from (call(x, draw(shape, BOOL)) for shape in (x.shape, x.shape[1:]))


def _with_mask(x, mask):
    return _masked(np.asarray(x), np.ma.getmaskarray(x) | mask)


def _filled_samples(draw, dtype):
    for (x,), _ in _tensors(draw, dtype):
        yield from (call(x, value) for value in (draw(x.shape[1:], dtype), True))


RECORDS = {
    "with_mask": Record(
        ALL,
        _with_mask_samples,
        _with_mask,
        refusals=[
            refuses(WrongDType, "mask is int64, but must be bool", VECTOR, WHOLES),
            refuses(Invalid, "mask has shape (2,)", MATRIX, FLAGS[:2]),
        ],
    ),
    "mask_nans": Record(ALL, _tensors, lambda x: _with_mask(x, np.isnan(np.asarray(x)))),
    "mask_of": Record(ALL, _tensors, np.ma.getmaskarray),
    "filled": Record(
        ALL,
        _filled_samples,
        lambda x, value: np.where(np.ma.getmaskarray(x), np.asarray(value, x.dtype), np.asarray(x)),
        refusals=[
            refuses(WrongDType, "would drop the imaginary parts", VECTOR, COMPLEXES),
            refuses(WrongDType, "would truncate fill_value", WHOLES, VECTOR),
            refuses(WrongDType, "would truncate fill_value", WHOLES, 0.5),
            refuses(Invalid, "fill_value has shape (2, 3)", VECTOR, MATRIX),
        ],
    ),
}
