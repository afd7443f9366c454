"""Scans. The five primitives have suites of their own, whose references and refusals serve here too."""

import re

import numpy as np

from tests.ops.dtype_rules import NUMERIC, cast, rounded, summed, wide
from tests.ops.record import EXACT, MATRIX, SUMMED, Invalid, Record, bad_axis, refuses
from tests.ops.records.reductions import BAD_DTYPES
from tests.ops.samples import call
from tests.support import arrays
from tests.support.arrays import ALL, COMPLEX, FLOATING


def _scan(name, compare):
    scan = arrays.RECORDS[name]

    def samples(draw, dtype):
        yield call(draw.spiked((6, 5), dtype) if dtype in FLOATING else draw((6, 5), dtype, -1, 1), 1)
        for position, (shape, dim) in enumerate([((7,), 0), ((2, 5, 3), -2), ((), 0), ((0, 3), 0), ((4, 2), 0)]):
            yield call(draw(shape, dtype, -1, 1), dim, reverse=position % 2 == 1)
        yield call(draw((3, 4), dtype, -1, 1), dim=1, dtype=COMPLEX[1] if dtype in COMPLEX else FLOATING[-1])

    refusals = [refuses(error, re.sub(r"\\(.)", r"\1", pattern), **given) for given, error, pattern in scan.refusals]
    return Record(scan.dtypes, samples, scan.reference, compare, refusals)


def _cumulative(function):
    def samples(draw, dtype):
        yield call(draw.spiked((6, 5), dtype), axis=1)
        for shape, axis in [((7,), None), ((2, 5, 3), -2), ((0, 3), 0), ((0, 3), 1)]:
            yield from (call(draw(shape, dtype), axis=axis, include_initial=initial) for initial in (False, True))
        yield call(draw((4,), dtype, 0, 3), dtype=draw.pick(COMPLEX if dtype in COMPLEX else NUMERIC))

    def reference(x, dtype=None, **options):
        dtype = dtype or summed(x.dtype)
        terms = wide(cast(x, dtype))
        return rounded(function(terms, dtype=terms.dtype, **options), dtype)

    refusals = [*bad_axis(MATRIX), *BAD_DTYPES, refuses(Invalid, "so it needs an axis", MATRIX)]
    return Record(ALL, samples, reference, SUMMED, refusals)


RECORDS = {
    "cummin": _scan("cummin", EXACT),
    "cummax": _scan("cummax", EXACT),
    "cumsum": _scan("cumsum", SUMMED),
    "cumprod": _scan("cumprod", SUMMED),
    "logcumsumexp": _scan("logcumsumexp", SUMMED),
    "cumulative_sum": _cumulative(np.cumulative_sum),
    "cumulative_prod": _cumulative(np.cumulative_prod),
}
