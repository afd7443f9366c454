"""The random number generator, against JAX's implementation of Philox."""

import math

import numpy as np

from tensord.spec.ops import generators
from tests.ops.dtype_rules import FLOAT32, FLOAT64, INT64
from tests.ops.record import WHOLES, Invalid, Record, WrongDType, refuses
from tests.ops.samples import call

SEED = np.array(7)


def _samples(draw, dtype):
    yield call(np.array(-0x0123456789ABCDEF), (5, 7), dtype, 2**32 - 1)
    yield from (call(SEED, shape, dtype) for shape in [(), (0, 2), (3,), (2**18 + 5,)])


def _philox(seed, shape, dtype, stream=0):
    from jax._src.random.philox4x32 import philox4x32_p

    size = math.prod(shape)
    key, blocks = np.array([seed]).view(np.uint32), np.arange(size, dtype=np.uint32)
    operands = np.broadcast_arrays(*key, blocks, *np.uint32([0, stream, 0]))
    words = np.stack(philox4x32_p.bind(*operands), axis=1).ravel()
    if dtype == FLOAT32:
        values = (words >> 8) / 2**24
    else:
        values = words.view(INT64) if dtype == INT64 else (words.view(np.uint64) >> 11) / 2**53
    return values[:size].astype(dtype).reshape(shape)


RECORDS = {
    "philox": Record(
        [FLOAT32, FLOAT64, INT64],
        _samples,
        _philox,
        refusals=[
            refuses(Invalid, "must have no dims", WHOLES, (2,), "float32"),
            refuses(WrongDType, "must be int64", np.array(0.5), (2,), "float32"),
            refuses(WrongDType, "use float32, float64 or int64", SEED, (2,), "float16"),
            refuses(Invalid, "stream is -1", SEED, (2,), "float32", -1),
        ],
        function=generators.philox,
    ),
}
