"""Sorting and the statistics of data with missing values, ties and infinities, against pandas and NumPy."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import tensord as td
from tests.ops.records.statistics import exact_quantile
from tests.support.devices import on_devices
from tests.support.masked_arrays import as_nan, assert_same, random_masked

pytestmark = [pytest.mark.usefixtures("device_service"), pytest.mark.sampled(4, xla=0, torch=0, strict=0, cluster=0)]
on_eager_devices = on_devices("cpu", "cuda", "strict")  # Elsewhere each case takes a compilation or many tasks.
SHAPES = [(9, 4), (40, 5), (2, 3), (1, 1), (0, 3), (3, 0)]
FINITE = [-2.5, -1, 0, 0.1, 1, 1, 3, 7]
INFINITE = [*FINITE, np.inf, np.inf, -np.inf]
WIDE_INTEGERS = [-(2**63), -(2**53) - 1, 0, 2**53, 2**53 + 1, 2**63 - 1]


def draw(seed, shape, values, dtype="float64"):
    """Return a masked array of these values, in which anything from none to all of a column is missing."""
    rng = np.random.default_rng(seed)
    data, mask = rng.choice(np.array(values, dtype), shape), rng.random(shape) < rng.choice([0, 0.3, 0.6, 1], shape[1:])
    data[mask] = rng.choice([np.nan, np.inf, 99] if data.dtype.kind == "f" else [-99, 99], mask.sum())
    return np.ma.array(data, mask=mask, shrink=False)


def frame(x):
    return pd.DataFrame(as_nan(x))


@on_eager_devices
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("values", "dtype"), [(INFINITE, "Float64"), (WIDE_INTEGERS, "Int64"), ([0, 1], "boolean")])
def test_sorting_puts_missing_values_last_in_both_directions(shape, descending, values, dtype):
    x, k = draw(1, shape, values, pd.array([], dtype).dtype.type), min(shape[0], 7)
    order = td.argsort(x, axis=0, descending=descending).numpy()
    ordered, (top, top_order) = td.sort(x, axis=0, descending=descending), td.topk(x, k, axis=0, largest=descending)

    assert type(order) is np.ndarray
    assert ordered.shape == order.shape == shape
    for column, line in enumerate(x.T):
        expected = pd.Series(line.tolist(), dtype=dtype).sort_values(ascending=not descending, kind="stable")
        listed = [None if value is pd.NA else value for value in expected.tolist()]
        assert (order[:, column].tolist(), ordered[:, column].tolist()) == (expected.index.tolist(), listed)
        assert (top_order[:, column].tolist(), top[:, column].tolist()) == (expected.index.tolist()[:k], listed[:k])


@on_eager_devices
def test_a_nan_that_is_present_is_a_value():
    x = np.ma.array([5, np.nan, 2, 1], mask=[1, 0, 0, 0])
    assert (td.argsort(x).tolist(), td.argsort(x, descending=True).tolist()) == ([3, 2, 1, 0], [1, 2, 3, 0])
    for result in (td.median(x), td.quantile(x, 0), td.cov(x), td.corrcoef(x)):
        assert np.isnan(result.item())


@on_eager_devices
@pytest.mark.parametrize("shape", [*SHAPES, (9000, 4)])
@pytest.mark.parametrize("axis", [0, 1])
def test_quantiles_equal_those_of_pandas(shape, axis):
    x, q = draw(2, shape, np.arange(-50, 50) / 7), [0, 0.1, 0.5, 0.75, 1]
    columns = frame(x if axis == 0 else x.T)
    assert_same(td.median(x, axis=axis).numpy(), columns.median().to_numpy(float))
    assert_same(td.quantile(x, q, axis=axis).numpy(), columns.quantile(q).to_numpy(float))
    assert_same(td.quantile(x, 0.3, keepdims=True).numpy(), [[pd.Series(as_nan(x).ravel()).quantile(0.3)]])


@on_eager_devices
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("values", "dtype"), [(INFINITE, "float64"), (WIDE_INTEGERS, "int64"), ([0, 1], "bool")])
def test_quantiles_of_infinities_and_of_wide_integers_equal_those_of_fractions(seed, values, dtype):
    """pandas gives NaN beside an infinity, and overflows between distant integers."""
    x, q = draw(seed, (5, 30), values, dtype), [0, 0.25, 0.5, 1]
    got = td.concat([td.quantile(x, q, axis=0), td.median(x, axis=0, keepdims=True)]).numpy()
    expected = [[exact_quantile(line.compressed().tolist(), each) for line in x.T] for each in [*q, 0.5]]

    np.testing.assert_array_equal(got.mask, np.broadcast_to(x.mask.all(0), got.shape))
    np.testing.assert_allclose(as_nan(got), expected, rtol=1e-15, atol=2048 * (dtype == "int64"))


@on_eager_devices
@pytest.mark.parametrize("shape", [*SHAPES, (3000, 4)])
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
@pytest.mark.parametrize(
    "options", [{}, {"bins": 3, "density": True}, {"bins": 7, "range": (-0.7, 0.7)}, {"bins": [-1, 0.3, 0.3, 2]}]
)
def test_a_histogram_equals_numpys_of_the_present_values(shape, dtype, options):
    x, weights = draw(3, shape, np.arange(-20, 21) / 10, dtype), draw(4, shape, [0.5, 1, 2])
    for given, kept in ((None, None), (weights, weights.filled(0)[~x.mask])):
        with warnings.catch_warnings(action="ignore"):  # of a density without elements
            expected = np.histogram(x.compressed(), weights=kept, **options)
        hist, edges = (result.numpy() for result in td.histogram(x, weights=given, **options))
        np.testing.assert_allclose(hist, expected[0], rtol=1e-6, strict=True)
        np.testing.assert_array_equal(edges, expected[1], strict=True)


@on_eager_devices
@pytest.mark.parametrize("size", [0, 1, 30, 9000])
@pytest.mark.parametrize("minlength", [0, 3, 20])
def test_bincount_equals_numpys_of_the_present_values(size, minlength):
    rng, weights = np.random.default_rng(5), draw(5, (size,), [0.5, 1, 2])
    for share in (0.4, 1):
        mask = rng.random(size) < share
        x = np.ma.array(np.where(mask, rng.choice([-1, 2**60], size), rng.integers(0, 9, size)), mask=mask)
        for given, kept in ((None, None), (weights, weights.filled(0)[~mask])):
            assert td.bincount(x, given, minlength).tolist() == np.bincount(x.compressed(), kept, minlength).tolist()


def pairwise(x, statistic, least=2):
    """Apply NumPy's `statistic` to the rows that each two columns share. With fewer than `least`, it is missing."""
    result = np.ma.masked_all((x.shape[1],) * 2, x.dtype)
    for i, j in np.ndindex(result.shape):
        if (shared := ~x.mask[:, i] & ~x.mask[:, j]).sum() >= least:
            with warnings.catch_warnings(action="ignore"):
                result[i, j] = statistic(x.data[shared][:, [i, j]].T, shared)[0, 1]
    return result


@on_eager_devices
@pytest.mark.parametrize("shape", [(9, 4), (40, 6), (4, 12), (1, 2), (0, 3), (3, 0)])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_covariances_and_correlations_equal_those_of_pandas(shape, offset):
    x = draw(6, shape, [-2.5, 1, 1, 1, 3.125])
    assert_same(td.cov(x + offset, rowvar=False).numpy(), frame(x).cov(min_periods=2).to_numpy(float))

    correlations, present = td.corrcoef(x + offset, rowvar=False).numpy(), (~x.mask).astype(int)
    np.testing.assert_array_equal(np.ma.getmaskarray(correlations), present.T @ present < 2)
    np.testing.assert_allclose(as_nan(correlations), frame(x).corr().to_numpy(float), atol=1e-12)


@on_eager_devices
@pytest.mark.parametrize("outside", [0, 1e17, 1e300, np.inf, np.nan])
def test_what_a_pair_does_not_share_leaves_no_trace(outside):
    rng = np.random.default_rng(7)
    shared = np.round(rng.standard_normal((30, 3)) * 1024) / 1024
    shared[:, 2] = 0.125  # constant where it is shared
    x = np.ma.array(np.vstack([shared + 1e9, np.full((30, 3), outside)]), mask=False)
    x[30:, 1] = np.ma.masked

    np.testing.assert_allclose(td.cov(x.T).numpy()[1], np.cov(shared.T)[1], rtol=1e-12)
    np.testing.assert_allclose(as_nan(td.corrcoef(x.T).numpy())[1], pd.DataFrame(shared).corr()[1], rtol=1e-12)


@on_eager_devices
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("names", [(), ("fweights",), ("aweights",), ("fweights", "aweights")])
def test_weights_apply_to_the_observations_that_a_pair_shares(dtype, names):
    rng = np.random.default_rng(8)
    x = draw(8, (30, 5), [1, 2.5, -3, 0.25, *[1j, 2 - 1j] * (dtype == "complex128")], dtype)
    x[:10, 0] += 1e6
    choices = {"fweights": rng.integers(1, 4, 30), "aweights": rng.random(30) + 0.5}
    weights = {name: choices[name] for name in names}

    expected = pairwise(x, lambda pair, shared: np.cov(pair, **{name: w[shared] for name, w in weights.items()}))
    assert_same(td.cov(x[:, :3], x[:, 3:], rowvar=False, **weights).numpy(), expected, rtol=1e-9)


@on_eager_devices
def test_an_observation_whose_weight_is_missing_is_skipped():
    x, weights = np.array([[1, np.inf, 2, 4], [3, 0, 1, 9]]), np.ma.array([1, -7, 2, 1], mask=[0, 1, 0, 0])
    assert_same(td.cov(x, fweights=weights).numpy(), np.cov(x[:, [0, 2, 3]], fweights=[1, 2, 1]))


def test_every_device_skips_missing_values():
    x = np.ma.masked_invalid([[0, 1e9, 1e9 + 2, 1e9 + 1], [np.nan, 3, 1, 0]])
    columns = frame(x.T)
    assert_same(td.quantile(x, [0.25, 0.5], axis=1).numpy(), columns.quantile([0.25, 0.5]).to_numpy())
    assert_same(td.corrcoef(x).numpy(), columns.corr().to_numpy(), rtol=1e-7)
    assert td.sort(x[1], descending=True).tolist() == [3, 1, 0, None]
    assert td.histogram(x[1], 2).hist.tolist() == [2, 1]
    assert td.bincount(np.ma.array([9, 2, 0], mask=[1, 0, 0])).tolist() == [1, 0, 1]


def _of_each_column(function):
    return lambda x, present: torch.stack([function(line[keep]) for line, keep in zip(x.T, present.T, strict=True)])


def _of_each_pair(function):
    def statistic(x, present):
        pairs = np.ndindex(x.shape[1], x.shape[1])
        return torch.stack([function(x[present[:, i] & present[:, j]][:, [i, j]].T)[0, 1] for i, j in pairs])

    return statistic


GRADIENTS = {
    "median": (lambda x: td.median(x, axis=0), _of_each_column(lambda line: line.quantile(0.5))),
    "quantile": (lambda x: td.quantile(x, 0.3, axis=0), _of_each_column(lambda line: line.quantile(0.3))),
    "sort": (lambda x: td.sort(x, axis=0)[1], _of_each_column(lambda line: line.sort().values[1])),
    "cov": (lambda x: td.cov(x, rowvar=False) / 100, _of_each_pair(lambda pair: pair.cov() / 100)),
    "corrcoef": (lambda x: td.corrcoef(x, rowvar=False), _of_each_pair(torch.corrcoef)),
}


@on_eager_devices
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_is_pytorchs_for_the_present_values_and_zero_elsewhere(name):
    """The first column of the data is missing throughout, and the second has an outlier that the others lack."""
    ours, theirs = GRADIENTS[name]
    x = random_masked((16, 4), share=0.2)
    x += np.random.default_rng(9).random(x.shape) / 2  # no ties
    x[0, 1] = 1000

    leaf = torch.tensor(x.filled(0), requires_grad=True)
    theirs(leaf[:, 1:], torch.tensor(~x.mask[:, 1:])).sin().sum().backward()
    slope = td.grad(lambda x: td.sum(td.sin(ours(x))))(x).numpy()
    assert not slope[x.mask].any()
    np.testing.assert_allclose(slope, leaf.grad, atol=1e-9)
