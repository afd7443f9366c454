"""The statistics of plain tensors, where exact agreement with NumPy matters or NumPy itself is not accurate."""

import numpy as np
import pytest

import tensord as td
from tests.support.callers import MiB, refusal, shared, step
from tests.support.devices import on_devices, skip_unless_supported

pytestmark = pytest.mark.sampled(3, xla=0, torch=0, strict=0)


def on_local_devices(test):
    """Leave out the cluster, which runs the CPU's kernels and would take minutes in the tests' tiny chunks."""
    return on_devices(without=["cluster"])(pytest.mark.usefixtures("device_service")(test))


def assert_numpys_histogram(*arguments):
    for got, expected in zip(td.histogram(*arguments), np.histogram(*arguments), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((300_001,), None), ((20_000, 9), 0), ((20_000, 10), 1), ((9, 8, 7), (2, 0))]
)
def test_quantiles_have_the_bits_of_numpys(service, dtype, shape, axis):
    x, q = (np.random.default_rng(0).standard_normal(shape) * 1000).astype(dtype), np.array([0.99, 0, 0.31, 0.5, 1])
    np.testing.assert_array_equal(td.median(x, axis=axis), np.median(x, axis), strict=True)
    for each, got in zip(q.tolist(), td.quantile(x, q, axis=axis), strict=True):
        np.testing.assert_array_equal(got, np.quantile(x, each, axis), strict=True)


@on_local_devices
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize(("bins", "ends"), [(10, (0, 1)), (37, (-0.7, 2.3))])
def test_elements_on_and_beside_the_edges_fall_in_numpys_bins(device, dtype, bins, ends):
    skip_unless_supported(device, dtype)
    edges = np.histogram_bin_edges(np.ones(0, dtype), bins, ends)
    x = np.concatenate([edges, *[np.nextafter(edges, edges + side) for side in (-1, 1)]])
    x = x[(x == 0) | (abs(x) > 1e-4)]  # XLA reads a subnormal number as 0.
    x = np.tile(x, 20_000 if device == "cpu" else 1)  # enough for the compiled loops and the threads

    assert_numpys_histogram(x, bins, ends)
    assert_numpys_histogram(x, bins)
    unequal = edges[[0, 1, 2, 7, -1]]  # For these NumPy sorts, which is unreliable in float16.
    assert td.histogram(x, unequal).hist.tolist() == np.histogram(x.astype(float), unequal)[0].tolist()


@on_local_devices
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_histogram_of_integers_beyond_float64_equals_numpys(device, dtype):
    start = 1_700_000_000_000_000_001
    x = start + np.random.default_rng(1).integers(-50, 5050, 9000 if device == "cpu" else 100).astype(dtype)
    for arguments in ((4,), (4, (start, start + 5000)), (start + np.array([0, 1, 2, 77, 5000], dtype),)):
        assert_numpys_histogram(x, *arguments)


@pytest.mark.parametrize(("dtype", "largest"), [("int8", 127), ("uint8", 255), ("int64", 1000), ("int32", 10**6)])
def test_bincount_on_several_threads_equals_numpys(service, dtype, largest):
    x = np.random.default_rng(2).integers(0, largest, 1_100_001, dtype, endpoint=True)
    np.testing.assert_array_equal(td.bincount(td.asarray(x)[::-1]), np.bincount(x), strict=True)
    np.testing.assert_array_equal(td.bincount(x, x / 2), np.bincount(x, x / 2), strict=True)
    if x.dtype.kind == "i":
        x[-1] = -128
        with pytest.raises(td.InvalidArgumentError, match="x holds -128"):
            td.bincount(x)


@on_local_devices
def test_a_large_offset_costs_a_covariance_no_digits():
    x = np.round(np.random.default_rng(3).standard_normal((3, 101)) * 1024) / 1024
    np.testing.assert_allclose(td.cov(x + 1e12), np.cov(x), rtol=1e-12)
    np.testing.assert_allclose(td.corrcoef(x + 1e12), np.corrcoef(x), rtol=1e-12)
    assert np.diag(td.corrcoef(x.T)).tolist() == [1] * 101


@on_local_devices
@pytest.mark.parametrize("length", [7, 1001])
def test_a_constant_variable_has_no_correlation(length):
    rng = np.random.default_rng(4)
    constants = np.repeat(rng.standard_normal((40, 1)) * 10.0 ** rng.integers(-9, 9, (40, 1)), length, 1)
    assert np.isnan(td.corrcoef(constants, rng.standard_normal(length))[:-1].numpy()).all()


@on_local_devices
def test_the_gradient_of_a_histogram_reaches_the_weights_in_its_bins():
    def loss(weights):
        return td.sum(td.histogram([0.5, 9, 1, 2], [0, 1, 2], weights=weights).hist * td.asarray([3.0, 5.0]))

    assert td.grad(loss)(np.ones(4)).tolist() == [3, 0, 5, 5]


@pytest.mark.full
def test_bins_that_would_not_fit_in_memory_are_refused_before_they_are_allocated(tmp_path):
    steps = [
        step("bincount", "y", x=[0, 2**27]),
        step("bincount", "y", x=[0], minlength=2**27),
        step("histogram", "y edges", a=[0.0, 1.0], bins=2**27),
    ]
    with shared(tmp_path, "--memory-limit", "64MiB") as small:
        for one in steps:
            assert refusal(small.anyone.run(one, fetch=[])) == (413, "too_large")
        assert small.anyone.memory()["peak"] < 8 * MiB
