"""Windows, recurrences and groups, held to pandas and to plain loops."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensord as td
from tensord_service.backends.cpu import line_tiles
from tensord_service.modes.masked.tensor import masked
from tests.service.autograd.harness import on
from tests.support import series
from tests.support.devices import on_devices
from tests.support.sampling import is_full_pass

WINDOWS = ("min", "max", "sum", "mean", "var", "std")
SCANS = ("cummin", "cummax", "cumsum", "cumprod")
AWKWARD = (0.0, -0.0, 1.0, 1.0, 2.0, -3.0, np.inf, -np.inf, np.nan)


def run(device, name, *args, **kwargs):
    """Run an op in this process, and return its results as masked arrays."""
    with on(device) as upload:

        def tensor(x):
            if np.ma.isMaskedArray(x):
                return masked(upload(x.data), upload(np.ma.getmaskarray(x)))
            return upload(x) if isinstance(x, np.ndarray) else x

        results = getattr(td, name)(*map(tensor, args), **{key: tensor(value) for key, value in kwargs.items()})
        return [np.ma.array(x.numpy()) for x in (results if isinstance(results, tuple) else [results])]


def assert_same(actual, expected, rtol=1e-11, atol=1e-12):
    np.testing.assert_array_equal(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected))
    assert actual.dtype == expected.dtype
    if actual.dtype.kind in "fc":
        np.testing.assert_allclose(np.ma.filled(actual, 0), np.ma.filled(expected, 0), rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(np.ma.filled(actual, 0), np.ma.filled(expected, 0))


def examples(device):
    """Return the settings of a property test. On xla, each example needs a compilation."""
    in_full_pass, in_quick_pass = {"cpu": (150, 15), "xla": (3, 1)}.get(device, (25, 5))
    return settings(max_examples=in_full_pass if is_full_pass() else in_quick_pass)


@st.composite
def cases(draw, pools=("ordinary", "awkward", "integers"), longest=24):
    """Draw a matrix, a dim, and perhaps a mask, resets and keys."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, dim = draw(st.integers(0, longest).map(lambda k: longest - k)), draw(st.integers(0, 1))
    shape = (n, 2) if dim == 0 else (2, n)
    x = {
        "ordinary": rng.standard_normal(shape).round(1),
        "awkward": rng.choice(AWKWARD, shape),
        "integers": rng.choice([np.iinfo(np.int32).min, -1, 0, 1, np.iinfo(np.int32).max], shape).astype(np.int32),
    }[draw(st.sampled_from(pools))]
    if fraction := draw(st.sampled_from([0.3, 0, 0.8])):
        x = np.ma.array(x, mask=rng.random(shape) < fraction)

    options = {}
    if draw(st.booleans()):
        options["reset"] = rng.random(draw(st.sampled_from([shape, (n, 1) if dim == 0 else (n,)]))) < 0.2
    if keys := draw(st.sampled_from(["masked", None, "integers", "floats"])):
        options["by"] = {
            "integers": rng.choice([-(2**62), 5, 2**62], n),
            "masked": np.ma.array(rng.integers(0, 2, n), mask=rng.random(n) < 0.2),
            "floats": rng.choice([0.5, -0.0, 0.0, np.nan], n),
        }[keys]
    return x, dim, options


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Let a few elements cross the CPU's tiles."""
    monkeypatch.setattr(line_tiles, "TILE_SIZE", 10)


@on_devices(without=["cluster"])
@pytest.mark.sampled(3, xla=1, torch=1, strict=1)
@pytest.mark.parametrize("statistic", WINDOWS)
def test_a_window_equals_a_plain_loop(statistic, device):
    @examples(device)
    @given(cases(), st.sampled_from([3, 1, 2, 5, 8, 40]), st.floats(0, 1), st.sampled_from([1, 0, 2.5]))
    def check(case, window, fraction, correction):
        x, dim, options = case
        options = {**options, "min_periods": round(min(window, 6) * fraction)}
        options |= {"correction": correction} if statistic in ("var", "std") else {}
        results = run(device, f"rolling_{statistic}", x, window, dim, **options)
        for actual, expected in zip(results, series.rolling(statistic, x, window, dim, **options), strict=True):
            assert_same(actual, expected)
        if statistic in ("min", "max"):  # Each value is the very element that its index points at.
            chosen = np.take_along_axis(np.ma.getdata(x), results[1].filled(0), dim)
            assert (np.signbit(chosen) == np.signbit(results[0])).filled(True).all()

    check()


@on_devices(without=["cluster"])
@pytest.mark.sampled(2, xla=0, torch=1, strict=1)
@pytest.mark.parametrize("statistic", ["mean", "var", "std"])
def test_an_exponentially_weighted_statistic_equals_its_definition(statistic, device):
    @examples(device)
    @given(cases(longest=12), st.sampled_from([0.3, 0.5, 1, 0.001]), st.booleans())
    def check(case, alpha, adjust):
        x, dim, options = case
        options = {**options, "alpha": alpha, "adjust": adjust}
        [actual] = run(device, f"ewm_{statistic}", x, dim, **options)
        scale = 2.0**31 if x.dtype == np.int32 and statistic == "mean" else 1
        assert_same(actual, series.ewm(statistic, x, dim, **options), 1e-9, 1e-12 * scale)

    check()


@on_devices(without=["cluster"])
def test_forward_fill_equals_a_plain_loop(device):
    @examples(device)
    @given(cases(), st.sampled_from([1, None, 3]))
    def check(case, limit):
        x, dim, options = case
        [actual] = run(device, "forward_fill", x, dim, limit=limit, **options)
        assert_same(actual, series.forward_fill(x, dim, limit=limit, **options), 0, 0)

    check()


@on_devices(without=["cluster"])
def test_a_linear_scan_equals_a_plain_loop_whether_or_not_it_is_resumed(device):
    @examples(device)
    @given(cases(pools=["ordinary"]), st.booleans(), st.floats(0, 1))
    def check(case, reverse, fraction):
        b, dim, options = case
        a = np.random.default_rng(b.size).uniform(-1.2, 1.2, b.shape)
        reset = np.broadcast_to(options.get("reset", False), b.shape)
        expected = series.linear_scan(a, b, dim, reverse=reverse, reset=reset)
        assert_same(run(device, "linear_scan", a, b, dim, reverse=reverse, reset=reset)[0], expected)

        cut, carry = round(b.shape[dim] * fraction), True
        for part in [slice(cut), slice(cut, None)][:: -1 if reverse else 1]:
            key = (slice(None),) * dim + (part,)
            out, carry = run(device, "linear_scan", a[key], b[key], dim, reverse=reverse, reset=reset[key], carry=carry)
            carry = carry.data
            assert_same(out, expected[key])

    check()


@on_devices(without=["cluster"])
@pytest.mark.sampled(2, xla=1, torch=0, strict=1)
@pytest.mark.parametrize("name", [*SCANS, "logcumsumexp"])
def test_a_scan_by_keys_equals_a_scan_of_each_group(name, device):
    @examples(device)
    @given(cases(pools=["ordinary"]), st.booleans())
    def check(case, reverse):
        x, dim, options = case
        keys = np.ma.masked_invalid(options.get("by", np.arange(x.shape[dim]) % 3))
        reset = np.broadcast_to(options.get("reset", False), x.shape)
        results = run(device, name, x, dim, reverse=reverse, reset=reset, by=options.get("by", keys))

        expected = [np.ma.masked_all(x.shape, result.dtype) for result in results]
        for key in np.unique(keys.compressed()):
            rows = np.flatnonzero((keys == key).filled(False))
            at = (slice(None),) * dim + (rows,)
            values, *indices = run("cpu", name, x[at], dim, reverse=reverse, reset=reset[at])
            expected[0][at] = values
            if indices:
                expected[1][at] = np.ma.array(rows[indices[0].filled(0)], mask=indices[0].mask)
        for actual, wanted in zip(results, expected, strict=True):
            assert_same(actual, wanted)

    check()


@pytest.fixture(scope="module")
def frame():
    """Two columns of rounded prices with missing values, for tickers in a mixed order, of which some are missing."""
    rng = np.random.default_rng(5)
    prices = pd.DataFrame(100 + rng.standard_normal((3000, 2)).cumsum(0).round(1), columns=["a", "b"])
    return prices.mask(rng.random(prices.shape) < 0.1), pd.Series(rng.choice([0, 1, 2, 3, np.nan], len(prices)))


PANDAS = {
    **{
        f"rolling_{name}": ({"window": 30, "min_periods": 25}, lambda x, name=name: x.rolling(30, 25).agg(name))
        for name in WINDOWS
    },
    **{f"ewm_{name}": ({"span": 20}, lambda x, name=name: x.ewm(span=20).agg(name)) for name in ("mean", "var", "std")},
    "forward_fill": ({"limit": 1}, lambda x: x.ffill(limit=1)),
    **{name: ({}, lambda x, name=name: getattr(x, name)()) for name in SCANS[:3]},
}


@pytest.mark.sampled(10)
@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("name", PANDAS)
def test_a_frame_gives_what_pandas_gives(service, frame, name, is_grouped):
    (prices, tickers), (options, in_pandas) = frame, PANDAS[name]
    result = getattr(td, name)(prices, dim=0, **options, by=tickers if is_grouped else None)
    expected = prices.groupby(tickers).transform(in_pandas) if is_grouped else in_pandas(prices)
    actual = (result[0] if isinstance(result, tuple) else result).numpy()
    assert_same(actual, np.ma.masked_invalid(expected.to_numpy()), 1e-8)


@pytest.mark.parametrize("statistic", ["mean", "var"])
@pytest.mark.parametrize("options", [{"alpha": 0.2, "adjust": False}, {"half_life": 7.5}])
def test_each_kind_of_weights_gives_what_pandas_gives(service, frame, statistic, options):
    prices = frame[0]
    expected = prices.ewm(**{key.replace("_", ""): value for key, value in options.items()}).agg(statistic)
    actual = getattr(td, f"ewm_{statistic}")(prices, 0, **options).numpy()
    assert_same(actual, np.ma.masked_invalid(expected.to_numpy()), 1e-8)


@on_devices(without=["cluster"])
@pytest.mark.sampled(xla=1, torch=1, strict=1)
@pytest.mark.parametrize("statistic", WINDOWS)
def test_a_value_that_has_left_the_window_leaves_no_trace(statistic, device):
    x = np.random.default_rng(1).standard_normal((40, 1)).repeat(4, axis=1)
    x[11, 1:] = 1e17, np.inf, np.nan
    result = run(device, f"rolling_{statistic}", x, 5, 0)[0]
    np.testing.assert_array_equal(result[16:], result[16:, :1].repeat(4, axis=1))
    np.testing.assert_array_equal(result[4:11], result[4:11, :1].repeat(4, axis=1))
    assert np.isnan(result[11:16, 3]).all()


@on_devices(without=["cluster"])
def test_a_variance_is_accurate_far_from_zero_and_exactly_zero_for_a_constant(device):
    x = 1e9 + np.random.default_rng(2).standard_normal(60) * 1e-3
    x[30:45] = 1e9 + 0.1
    assert_same(run(device, "rolling_var", x, 10, 0)[0], series.rolling("var", x, 10, 0)[0], 1e-13, 0)
    assert_same(run(device, "ewm_var", x, 0, alpha=0.1)[0], series.ewm("var", x, 0, alpha=0.1), 1e-13, 0)
    assert not run(device, "ewm_var", x[30:45], 0, alpha=0.1)[0].any()


@on_devices(without=["cluster"])
def test_a_linear_scan_is_right_where_products_of_its_factors_leave_the_range_of_floats(device):
    a = np.stack([np.full(600, 1e3), np.full(600, 1e-3), np.tile([1e200, 1e200, 1e-200, 1e-200], 150)], axis=1)
    b = np.zeros_like(a)
    b[590, 0], b[0, 1], b[3, 2] = 1, np.inf, 1e-250
    assert_same(run(device, "linear_scan", a, b, 0)[0], series.linear_scan(a, b, 0), atol=0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["rolling_max", "rolling_std", "ewm_var", "forward_fill", "cummin"])
def test_windows_and_groups_that_cross_a_clusters_chunks_give_what_pandas_gives(name, cluster, large_chunks_url):
    rng = np.random.default_rng(4)
    prices, tickers = pd.Series(rng.standard_normal(250_000)), np.arange(250_000) % 7 // 3
    prices, (options, in_pandas) = prices.mask(rng.random(len(prices)) < 0.1), PANDAS[name]
    with td.connect(large_chunks_url, device="cluster"):
        result = getattr(td, name)(td.asarray(prices), dim=0, **options, by=td.asarray(tickers))
        result = result[0] if isinstance(result, tuple) else result
        assert result.device == "cluster"
        assert_same(result.numpy(), np.ma.masked_invalid(prices.groupby(tickers).transform(in_pandas)), 1e-8)


@on_devices(without=["cluster"])
def test_the_mean_of_equal_values_is_that_value(device):
    x = np.ma.masked_invalid([7, 0.1, 0.1, np.nan, 0.1, 0.1, 0.1, *[0.7] * 9, np.nan, 0.7])
    means = run(device, "rolling_mean", x, 4, 0, min_periods=3)[0]
    assert (means[4:7].tolist(), means[10:].tolist()) == ([0.1] * 3, [0.7] * 8)
    assert means[7] == pytest.approx(0.25)
    assert run(device, "rolling_mean", np.full(5, 0.1), 3, 0)[0][2:].tolist() == [0.1] * 3


def test_the_smallest_alpha_keeps_the_first_value():
    assert run("cpu", "ewm_mean", np.array([2.0, 3.0]), 0, alpha=5e-324, adjust=False)[0].tolist() == [2, 2]


def test_a_long_series_is_split_among_threads_and_streamed(service):
    x = np.random.default_rng(6).standard_normal(2**21 + 5).cumsum()
    values, indices = (result.numpy()[99:] for result in td.rolling_min(x, 100, 0))
    np.testing.assert_array_equal(values, pd.Series(x).rolling(100).min()[99:])
    np.testing.assert_array_equal(values, x[indices])


def test_a_python_factor_is_not_rounded_to_half_precision(service):
    result = td.linear_scan(0.999, td.ones(2000, dtype="bfloat16"), 0)
    assert result.dtype == td.bfloat16
    assert result[-1].item() == pytest.approx((1 - 0.999**2000) / 0.001, rel=0.01)


def test_keys_and_a_carry_exclude_each_other(service):
    with pytest.raises(td.InvalidArgumentError, match=r"cumsum: a carry .* cannot be used together with by"):
        td.cumsum(np.ones(3), 0, by=np.arange(3), carry=True)


def _in_torch(name, values, ages):
    """Return one result of an op from the present values that it depends on, of which the last is the newest."""
    family, _, statistic = name.partition("_")
    if family == "ewm":
        weights = 0.7 ** torch.tensor(ages, dtype=torch.float64)
        mean, total = (weights * values).sum() / weights.sum(), weights.sum()
        variance = (weights * (values - mean) ** 2).sum() / (total - (weights**2).sum() / total)
        return {"mean": mean, "var": variance, "std": variance.sqrt()}[statistic]
    return values[-1] if name == "forward_fill" else getattr(values, statistic or name.removeprefix("cum"))()


@pytest.mark.parametrize("name", PANDAS)
def test_a_gradient_with_missing_values_and_keys_equals_pytorchs(service, name):
    rng = np.random.default_rng(3)
    data, cotangent = rng.standard_normal((2, 20))
    is_missing, keys = rng.random(20) < 0.25, rng.integers(0, 2, 20)
    options = {"rolling": {"window": 4, "min_periods": 2}, "ewm": {"alpha": 0.3}}.get(name.partition("_")[0], {})

    def result_of(x):
        result = getattr(td, name)(td.mask_nans(x), dim=0, by=keys, **options)
        return result[0] if isinstance(result, tuple) else result

    x = np.where(is_missing, np.nan, data)
    actual, is_defined = td.grad(lambda x: td.sum(result_of(x) * cotangent))(x), ~td.mask_of(result_of(x)).numpy()

    leaf, total = torch.tensor(data, requires_grad=True), 0
    for (row,), history in series.histories((20,), 0, by=keys):
        ages = {
            where: age for age, (where,) in enumerate(history[::-1][: options.get("window")]) if not is_missing[where]
        }
        if is_defined[row]:
            rows = sorted(ages)
            total = total + cotangent[row] * _in_torch(name, leaf[rows], [ages[where] for where in rows])
    np.testing.assert_allclose(actual.numpy(), torch.autograd.grad(total, leaf)[0], atol=1e-12)
