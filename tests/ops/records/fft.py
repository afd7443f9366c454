"""Fourier transforms, against SciPy in double precision."""

import numpy as np
import scipy.fft

from tests.ops.dtype_rules import FLOAT64, REAL, cast, complex_of, double, real_of
from tests.ops.record import (
    CLOSE,
    COMPLEXES,
    MATRIX,
    SUMMED,
    VECTOR,
    Invalid,
    Record,
    WrongDType,
    bad_axis,
    refuses,
)
from tests.ops.records.views import rearranging
from tests.ops.samples import call
from tests.support.arrays import ALL, FLOATING

# fmt: off
_ONE_AXIS = [
    call((3, 8)), call((7,)), call((5, 3), axis=0), call((2, 6, 3), axis=-2, norm="ortho"), call((6,), n=9),
    call((2, 6), n=4, norm="forward"), call((5,), n=1), call((0, 4)), call((67,), norm="backward"),
]
_MANY_AXES = [
    call((3, 4)), call((5,)), call((2, 3, 4), norm="ortho"), call((2, 3, 4), axes=(2, 0)),
    call((3, 4), s=(4, 3), axes=(0, 1), norm="forward"), call((2, 3, 4), s=(2, 7)),
    call((3, 4), s=(-1, 6), axes=(0, -1)), call((0, 3, 4), axes=(1, 2)),
]
# fmt: on
_BAD_NORM = refuses(Invalid, "norm is 'none'", VECTOR, norm="none")
_BAD_ONE = [*bad_axis(MATRIX), refuses(Invalid, "at least one point, not 0", VECTOR, n=0), _BAD_NORM]
_BAD_MANY = [
    refuses(Invalid, "both need the same length", MATRIX, s=(2,), axes=(0, 1)),
    refuses(Invalid, "twice", MATRIX, axes=(0, 0)),
    refuses(Invalid, "at least one point", MATRIX, s=(0, 2), axes=(0, 1)),
    _BAD_NORM,
]


def _transform(name, dtypes=ALL, gives_reals=False):
    cases, refusals = (_MANY_AXES, _BAD_MANY) if name.endswith("n") else (_ONE_AXIS, _BAD_ONE)

    def samples(draw, dtype):
        yield from (call(draw(shape, dtype), **options) for (shape,), options in cases)

    def reference(x, **options):
        dtype = complex_of(x.dtype)
        return cast(getattr(scipy.fft, name)(double(x), **options), real_of(dtype) if gives_reals else dtype)

    only_reals = [refuses(WrongDType, "takes real numbers", COMPLEXES)] if dtypes is REAL else []
    return Record(dtypes, samples, reference, SUMMED, refusals + only_reals)


def _frequencies(function):
    def samples(draw, dtype):
        yield from (call(n, d=d, dtype=dtype) for n, d in [(8, 0.1), (7, 2), (1, 1.0)])
        yield call(5)

    refusals = [refuses(Invalid, "at least one point", 0), refuses(WrongDType, "real floating", 4, dtype="int32")]
    return Record(FLOATING, samples, lambda n, d=1, dtype=FLOAT64: cast(function(n, d), dtype), CLOSE, refusals)


def _shift(function):
    cases = [call((4, 5)), call((5,)), call((3, 4, 5), axes=(0, -1)), call((3, 4), axes=0), call((0, 3)), call((1,))]
    return rearranging(function, cases, bad_axis(MATRIX, name="axes"))


_RECORDS = {
    **{name: _transform(name) for name in ("fft", "ifft", "fftn", "ifftn")},
    **{name: _transform(name, REAL) for name in ("rfft", "ihfft", "rfftn")},
    **{name: _transform(name, gives_reals=True) for name in ("irfft", "hfft", "irfftn")},
    "fftfreq": _frequencies(np.fft.fftfreq),
    "rfftfreq": _frequencies(np.fft.rfftfreq),
    "fftshift": _shift(np.fft.fftshift),
    "ifftshift": _shift(np.fft.ifftshift),
}
RECORDS = {f"fft.{name}": record for name, record in _RECORDS.items()}
