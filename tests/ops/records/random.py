"""Random tensors. The reference gives only a shape and a dtype; the values are held against their law."""

import numpy as np
import scipy.stats

from tests.ops.dtype_rules import FLOAT64, INT64, INTEGERS, cast, double
from tests.ops.record import Invalid, Record, WrongDType, refuses
from tests.ops.samples import call
from tests.support.arrays import FLOATING

_MANY = (40, 100)
_UNLIKELY = 1e-6  # the p-value below which a law is rejected


def _drawn(dtypes, default, laws, check, refusals):
    def samples(draw, dtype):
        seeds = iter(draw.rng.integers(2**62, size=20).tolist())
        for law in laws(dtype):
            yield call(_MANY, seed=next(seeds), dtype=dtype, **law)
        yield from (call(shape, seed=next(seeds), dtype=dtype, **laws(dtype)[0]) for shape in [(), (0, 2), 3])
        yield call(_MANY, seed=0, **laws(default)[0])

    def compare(results, expected, sample):
        check(results[0].ravel(), **{name: x for name, x in sample.kwargs.items() if name not in ("seed", "dtype")})

    law = laws(default)[0]
    refusals = [
        *refusals,
        refuses(Invalid, "seed is -1", 2, seed=-1, **law),
        refuses(Invalid, "the argument seed is missing", 2, **law),
        refuses(Invalid, "negative size", -2, seed=0, **law),
        refuses(WrongDType, "dtype is bool; use one of", 2, seed=0, dtype="bool", **law),
    ]
    return Record(dtypes, samples, lambda shape, dtype=default, **law: np.zeros(shape, dtype), compare, refusals)


def _assert_follows(x, law):
    if x.size > 100:
        assert scipy.stats.kstest(x, law.cdf).pvalue > _UNLIKELY, "the distribution is another"
        assert scipy.stats.pearsonr(x[1:], x[:-1]).pvalue > _UNLIKELY, "neighbours are correlated"


def _check_uniform(x, low=0, high=1):
    assert ((low <= double(x)) & (double(x) < high)).all(), "a value is out of range"
    _assert_follows(double(x), scipy.stats.uniform(low, high - low))


def _check_normal(x, mean=0, std=1):
    if std:
        _assert_follows(double(x), scipy.stats.norm(mean, std))
    else:
        assert (double(x) == mean).all(), "a value is not the mean"


def _check_integers(x, high, low=0):
    assert all(low <= value < high for value in x.tolist()), "a value is out of range"
    if x.size > 100:
        counts = np.bincount([(value - low) * 8 // (high - low) for value in x.tolist()], minlength=8)
        assert scipy.stats.chisquare(counts).pvalue > _UNLIKELY, "the distribution is another"


def _integer_laws(dtype):
    limits = np.iinfo(dtype)
    return [{"low": limits.max - 15, "high": limits.max + 1}, {"high": 8}, {"low": limits.min, "high": limits.max + 1}]


def _check_permutation(results, expected, sample):
    [x], [ordered] = results, expected
    assert (np.sort(x) == ordered).all(), "it is no permutation"
    if x.size > 100:
        assert scipy.stats.pearsonr(cast(x, float), ordered).pvalue > _UNLIKELY, "it is not shuffled"


RECORDS = {
    "random.uniform": _drawn(
        FLOATING,
        FLOAT64,
        lambda dtype: [{}, {"low": -3, "high": 5.0}],
        _check_uniform,
        [refuses(Invalid, "there is no finite range", 2, seed=0, high=high) for high in (-1, np.inf)],
    ),
    "random.normal": _drawn(
        FLOATING,
        FLOAT64,
        lambda dtype: [{}, {"mean": -3, "std": 2.5}, {"mean": 2, "std": 0}],
        _check_normal,
        [refuses(Invalid, "std is -1", 2, seed=0, std=-1)],
    ),
    "random.integers": _drawn(
        INTEGERS,
        INT64,
        _integer_laws,
        _check_integers,
        [
            refuses(Invalid, "there is no integer from 3 up to 3", 2, seed=0, low=3, high=3),
            refuses(Invalid, "does not fit int8", 2, seed=0, high=129, dtype="int8"),
        ],
    ),
    "random.permutation": Record(
        [INT64],
        lambda draw, dtype: [call(n, seed=n + 1) for n in (1000, 0, 1, 5)],
        lambda n, seed: np.arange(n),
        _check_permutation,
        [refuses(Invalid, "negative size", -1, seed=0), refuses(Invalid, "seed is -1", 3, seed=-1)],
    ),
}
