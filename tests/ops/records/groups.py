"""The sort into groups."""

import numpy as np

from tensord.spec.ops.groups import group_order
from tests.ops.dtype_rules import REAL
from tests.ops.record import COMPLEXES, EXACT, MATRIX, Invalid, Record, WrongDType, refuses
from tests.ops.samples import call


def _samples(draw, dtype):
    yield call(draw((9,), dtype, 0, 3))
    yield call(draw((0,), dtype))
    yield call(draw.edgy((30,), dtype))
    yield call(draw.edgy((12,), dtype), mask=draw.rng.random(12) < 0.4)


def _group_order(keys, mask=None):
    mask = np.zeros(keys.shape, bool) if mask is None else mask
    labels = [
        (2, 0) if missing else (1, 0) if key != key else (0, key)
        for key, missing in zip(keys.tolist(), mask, strict=True)
    ]
    order = np.array(sorted(range(len(keys)), key=labels.__getitem__), np.int64)
    starts = [position == 0 or labels[row] != labels[order[position - 1]] for position, row in enumerate(order)]
    return order, np.argsort(order), np.array(starts, bool)


_REFUSALS = [refuses(Invalid, "must be a vector", MATRIX), refuses(WrongDType, "complex", COMPLEXES)]
RECORDS = {"group_order": Record(REAL, _samples, _group_order, EXACT, _REFUSALS, group_order)}
