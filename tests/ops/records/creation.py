"""New tensors."""

import numpy as np

import tensord as td
from tests.ops.dtype_rules import FLOAT64, INEXACT, INTEGERS, NUMERIC, UNSIGNED, cast, common
from tests.ops.record import (
    COMPLEXES,
    EXACT,
    MATRIX,
    VECTOR,
    WHOLES,
    Invalid,
    Record,
    Tolerance,
    WrongDType,
    refuses,
)
from tests.ops.samples import SHAPES, call, edges
from tests.support.arrays import ALL, COMPLEX, WHOLE

_STEPPED = Tolerance(4, 4, normwise=True)


def _bad_shapes(*fill):
    return [
        refuses(Invalid, "has a negative size", (2, -1), *fill),
        refuses(Invalid, "shape is 2.5, but should be", 2.5, *fill),
        refuses(td.TooLargeError, "is too large", (2**40, 2**40), *fill),
    ]


def _fills(dtype):
    return [edges(dtype)[at].item() for at in (-1, 1, -2)]


def _full_samples(draw, dtype):
    for position, shape in enumerate([(2, 3), 4, *SHAPES]):
        yield call(shape, _fills(dtype)[position % 3], dtype=dtype)
    yield from (call((2,), fill) for fill in (True, -7, 0.1, 1 - 2j))
    yield call((2, 3), draw((3,), dtype))
    yield call((2,), draw((), dtype), dtype=COMPLEX[1])


def _full(shape, fill_value, dtype=None):
    return np.full(shape, cast(fill_value, dtype or common(fill_value)))


def _constant(value):
    def samples(draw, dtype):
        yield from (call(shape, dtype=dtype) for shape in [(2, 3), 4, *SHAPES])
        yield call([3, 2])

    return Record(ALL, samples, lambda shape, dtype=FLOAT64: _full(shape, value, dtype), EXACT, _bad_shapes())


def _full_like_samples(draw, dtype):
    for position, shape in enumerate(SHAPES):
        yield call(draw(shape, dtype), _fills(dtype)[position % 3])
    yield call(draw((2, 3), draw.partner(dtype)), _fills(dtype)[0], dtype=dtype)
    yield call(draw((2, 3), dtype), draw((), dtype), device="cpu")


def _full_like(x, fill_value, dtype=None, device=None):
    return _full(x.shape, fill_value, dtype or x.dtype)


def _constant_like(value):
    def samples(draw, dtype):
        yield from (call(draw.edgy(shape, dtype)) for shape in SHAPES)
        yield call(draw((2, 3), dtype), dtype=draw.partner(dtype))
        yield call(draw((2, 3), dtype), device="cpu")

    return Record(ALL, samples, lambda x, **options: _full_like(x, value, **options))


def _arange_samples(draw, dtype):
    yield from (call(*bounds, dtype=dtype) for bounds in [(2, 100, 7), (5,), (0,), (9, 2, -2), (3, 1), (3, 4, 50)])
    yield from (call(*bounds) for bounds in [(4,), (4.0,), (-3, 3), (1, 2, 0.25), (0.5, -2, -0.3), (2**62, 2**62 + 3)])
    yield call(1, stop=8, step=3)
    if dtype in INTEGERS:
        yield call(np.iinfo(dtype).max - 4, np.iinfo(dtype).max, dtype=dtype)
    else:
        yield call(-1, 1, 0.125, dtype=dtype)


def _arange(start, stop=None, step=1, dtype=None):
    start, stop = (0, start) if stop is None else (start, stop)
    inferred = common(start, stop, step)
    return np.array(range(start, stop, step) if inferred in WHOLE else np.arange(start, stop, step), dtype or inferred)


def _linspace_samples(draw, dtype):
    for num in (7, 0, 1, 2):
        yield call(-1, 2.5, num, dtype=dtype)
        yield call(3, -2, num=num, dtype=dtype, endpoint=False)
    yield call(0, 10, 4)
    yield call(1j, 2, 5)


def _linspace(start, stop, num, dtype=None, endpoint=True):
    steps = max(num - endpoint, 1)
    return cast([start + (stop - start) * i / steps for i in range(num)], dtype or common(0.0, start, stop))


def _eye_samples(draw, dtype):
    for sizes, k in [((3, 4), 1), ((3,), 0), ((4, 2), -1), ((0,), 0), ((2, 0), 0), ((2, 3), 9), ((2, 3), -9)]:
        yield call(*sizes, k=k, dtype=dtype)
    yield call(2)


def _triangle(function):
    def samples(draw, dtype):
        yield call(draw.edgy((4, 5), dtype))
        for shape, k in [((2, 3, 4), 1), ((4, 2), -1), ((0, 3), 0), ((2, 0), 1), ((3, 3), 9), ((3, 3), -9)]:
            yield call(draw(shape, dtype), k=k)

    return Record(ALL, samples, function, EXACT, [refuses(Invalid, "a matrix needs two dims", VECTOR)])


def _meshgrid_samples(draw, dtype):
    for sizes in [(2, 3), (4,), (2, 3, 4), (0, 2)]:
        yield call(*[draw((size,), dtype) for size in sizes])
        yield call(*[draw((size,), dtype) for size in sizes], indexing="ij")


RECORDS = {
    "full": Record(
        ALL,
        _full_samples,
        _full,
        refusals=[
            *_bad_shapes(1),
            refuses(Invalid, "fill_value is -1, which does not fit uint8", 2, -1, dtype=UNSIGNED[0]),
            refuses(Invalid, "fill_value is nan, which does not fit int32", 2, np.nan, dtype="int32"),
            refuses(WrongDType, "would drop the imaginary parts", 2, 1j, dtype=FLOAT64),
            refuses(Invalid, "does not broadcast to (2,)", 2, VECTOR),
        ],
    ),
    "zeros": _constant(0),
    "ones": _constant(1),
    "empty": _constant(0),
    "full_like": Record(
        ALL,
        _full_like_samples,
        _full_like,
        refusals=[
            refuses(Invalid, "does not fit int64", WHOLES, 2**63),
            refuses(WrongDType, "would drop the imaginary parts", VECTOR, COMPLEXES),
        ],
    ),
    "zeros_like": _constant_like(0),
    "ones_like": _constant_like(1),
    "empty_like": _constant_like(0),
    "arange": Record(
        NUMERIC,
        _arange_samples,
        _arange,
        _STEPPED,
        [
            refuses(Invalid, "in steps of 0", 0, 5, 0),
            refuses(Invalid, "there is no range", 0, np.inf),
            refuses(Invalid, "the last element is 299, which does not fit int8", 300, dtype="int8"),
            refuses(WrongDType, "bool has no arithmetic", 2, dtype="bool"),
        ],
    ),
    "linspace": Record(
        INEXACT,
        _linspace_samples,
        _linspace,
        _STEPPED,
        [
            refuses(Invalid, "negative size", 0, 1, -1),
            refuses(WrongDType, "int32 cannot hold even steps", 0, 1, 3, dtype="int32"),
            refuses(WrongDType, "would drop the imaginary parts", 0, 1j, 3, dtype=FLOAT64),
        ],
    ),
    "eye": Record(ALL, _eye_samples, np.eye, EXACT, [refuses(Invalid, "negative size", 2, -1)]),
    "tril": _triangle(np.tril),
    "triu": _triangle(np.triu),
    "meshgrid": Record(
        ALL,
        _meshgrid_samples,
        np.meshgrid,
        refusals=[
            refuses(Invalid, "it takes vectors, not shape (2, 3)", VECTOR, MATRIX),
            refuses(Invalid, "should be 'xy' or 'ij'", VECTOR, indexing="yx"),
        ],
    ),
}
