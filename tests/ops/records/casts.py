"""Other dtypes and devices, and the parts of complex numbers."""

import numpy as np

import tensord as td
from tensord.spec.ops import casts
from tests.ops.dtype_rules import BOOL, INEXACT, REAL, SIGNED, UNSIGNED, cast, common, complex_of
from tests.ops.record import COMPLEXES, MATRIX, VECTOR, Invalid, Record, WrongDType, fails, refuses
from tests.ops.samples import BROADCASTS, SHAPES, call, edges
from tests.support.arrays import ALL, COMPLEX, WHOLE


def any_tensors(draw, dtype):
    yield call(draw.edgy((4, 6), dtype))
    yield from (call(draw(shape, dtype)) for shape in SHAPES)


def _astype_samples(draw, dtype):
    yield call(edges(dtype), BOOL)
    for target in COMPLEX if dtype in COMPLEX else ALL[1:]:
        if dtype in INEXACT and target in WHOLE:  # a float that does not fit gives an unspecified value
            yield call(draw((3, 5), dtype, -100 if target in SIGNED else 0, 100), target)
        else:
            yield call(np.concatenate([edges(dtype), draw((9,), dtype, -100, 100)]), target)
    yield call(draw((), dtype), dtype, copy=False)
    yield call(draw((0, 2), dtype), COMPLEX[0], copy=False)
    yield call(draw((2, 3), dtype), COMPLEX[1], device="cpu")


def _to_device_samples(draw, dtype):
    yield from (call(*sample.args, "cpu") for sample in any_tensors(draw, dtype))


def _bitcast_samples(draw, dtype):
    yield call(draw.edgy((32,), dtype), UNSIGNED[0])
    yield from (call(draw((16,), dtype), target) for target in ALL)
    yield call(draw((0,), dtype), REAL[-1])


def _make_complex_samples(draw, dtype):
    yield call(edges(dtype)[:, None].copy(), edges(dtype))
    yield from (call(draw(left, dtype), draw(right, draw.partner(dtype, REAL))) for left, right in BROADCASTS)


def _make_complex(real, imag):
    out = np.empty(np.broadcast_shapes(real.shape, imag.shape), complex_of(common(real, imag)))
    out.real, out.imag = real, imag
    return out


RECORDS = {
    "astype": Record(
        ALL,
        _astype_samples,
        lambda x, dtype, **options: cast(x, dtype),
        refusals=[
            *[refuses(WrongDType, "would drop the imaginary parts", COMPLEXES, to) for to in (REAL[-1], UNSIGNED[0])],
            refuses(WrongDType, "'float7', which is not a dtype", VECTOR, "float7"),
        ],
    ),
    "to_device": Record(
        ALL,
        _to_device_samples,
        lambda x, device: x,
        refusals=[fails(td.DeviceError, "abacus", VECTOR, "abacus")],
    ),
    "bitcast": Record(
        ALL,
        _bitcast_samples,
        lambda x, dtype: np.frombuffer(x.tobytes(), np.uint8 if dtype == BOOL else dtype).astype(dtype),
        refusals=[
            refuses(Invalid, "must be a vector", MATRIX, "int64"),
            refuses(Invalid, "x has 24 bytes, but must have a multiple of 16", VECTOR, "complex128"),
        ],
        function=casts.bitcast,
    ),
    "real": Record(ALL, any_tensors, np.real),
    "imag": Record(ALL, any_tensors, np.imag),
    "make_complex": Record(
        REAL,
        _make_complex_samples,
        _make_complex,
        refusals=[
            refuses(WrongDType, "it takes real numbers", COMPLEXES, VECTOR),
            refuses(Invalid, "do not broadcast", MATRIX, VECTOR[:2]),
        ],
    ),
}
