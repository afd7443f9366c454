"""Reductions of long and badly scaled inputs, against references in a wider precision."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import tensord as td
from tensord.spec.buffers import BufferPool
from tensord.spec.tensor import TensorType
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.kernels import array_api
from tests.support.arrays import BFLOAT16
from tests.support.devices import skip_unless_supported
from tests.support.sampling import is_full_pass

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.sampled(strict=0, cluster=0)]

WIDER = {np.float32: np.float64, np.float64: np.longdouble}
SHAPES = [(200_003, 2), (3, 70_001), (37, 301, 41), (45, 7)]


def samples(rng, shape, dtype):
    """Inputs on which a running total, an uncorrected mean or an unscaled square goes wrong."""
    noise, limits = rng.standard_normal(shape), np.finfo(dtype)
    return {
        "constant": np.full(shape, 281.3),
        "offset": 1 / limits.eps + rng.integers(0, 3, shape),
        "wide range": np.abs(noise) * 10.0 ** rng.uniform(-8, 8, shape),
        "huge": (noise + 3) * float(limits.max) ** 0.7,
        "tiny": (noise + 3) * float(limits.tiny) ** 0.7,
    }


def in_random_layout(rng, x):
    """A tensor with the values of `x` that is a view of permuted, flipped or spaced-out memory."""
    order = rng.permutation(x.ndim)
    stored, step = x.transpose(order), int(rng.choice([1, 1, -1, 2]))
    stored = np.repeat(stored, 2, -1) if step == 2 else stored[..., ::step]
    return td.permute_dims(td.asarray(stored)[..., ::step], np.argsort(order).tolist())


def references(wide, axes):
    """NumPy adds pairwise only along a contiguous last dim, so the reduced dims are moved there."""
    kept = [size for dim, size in enumerate(wide.shape) if dim not in axes]
    lines = np.ascontiguousarray(np.moveaxis(wide, axes, range(-len(axes), 0)).reshape(*kept, -1))
    variance = (lines - lines[..., :1]).var(-1)
    norm = np.sqrt((lines * lines).sum(-1))
    return {"sum": lines.sum(-1), "mean": lines.mean(-1), "var": variance, "std": np.sqrt(variance), "norm": norm}


@pytest.mark.sampled(1, xla=0, torch=0)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reductions_agree_with_a_wider_precision_along_every_axis(device, dtype):
    if np.finfo(WIDER[dtype]).eps == np.finfo(dtype).eps:
        pytest.skip("long double is no wider than float64 on this platform")
    rng, limits, is_full = np.random.default_rng(0), np.finfo(dtype), is_full_pass()
    functions = {"sum": td.sum, "mean": td.mean, "var": td.var, "std": td.std, "norm": td.linalg.vector_norm}
    for shape in SHAPES if is_full or device == "cpu" else SHAPES[:1]:
        choices = [*[(dim,) for dim in range(len(shape))], tuple(range(len(shape))), *[(0, 2)] * (len(shape) == 3)]
        layout_seed = rng.integers(1 << 32)
        for number, (kind, values) in enumerate(samples(rng, shape, dtype).items()):
            # One layout for all kinds lets xla reuse its executable.
            x = values.astype(dtype)
            tensor = in_random_layout(np.random.default_rng([layout_seed, number * (device == "cpu")]), x)
            found = {(name, axes): f(tensor, axis=axes) for name, f in functions.items() for axes in choices}
            for axes in choices:
                for name, expected in references(x.astype(WIDER[dtype]), axes).items():
                    result, case = found[name, axes].numpy(), f"{name} of {kind} {shape} over {axes}"
                    assert result.dtype == dtype, case
                    tolerances = {"rtol": 16 * limits.eps, "atol": limits.tiny * (kind == "tiny" and name == "var")}
                    np.testing.assert_allclose(result, expected.astype(dtype), **tolerances, err_msg=case)


@pytest.mark.sampled(xla=0)
def test_a_long_constant_column_has_its_own_mean_and_no_spread(device):
    x = td.full((1_000_000, 2), 281.3, dtype=td.float32)
    value = float(np.float32(281.3))
    assert td.mean(x, axis=0).tolist() == [value] * 2
    assert td.std(x, axis=0).tolist() == td.var(x, axis=0).tolist() == [0, 0]
    assert td.sum(x, axis=0).tolist() == [float(np.float32(value * 1e6))] * 2
    assert td.layer_norm(x, axis=0).max().item() == 0
    np.testing.assert_allclose(td.linalg.vector_norm(x, axis=0, ord=1), value * 1e6, rtol=2e-7)
    np.testing.assert_allclose(td.linalg.matrix_norm(x, ord=1), value * 1e6, rtol=2e-7)
    np.testing.assert_allclose(td.linalg.matrix_norm(x), value * math.sqrt(2e6), rtol=3e-7)
    np.testing.assert_allclose(td.logsumexp(x / 100, axis=0), value / 100 + math.log(1e6), rtol=3e-7)


def test_many_short_dims_are_summed_as_accurately_as_one_long_one(device):
    for shape, axes in [((16,) * 5, None), ((32, 3, 32, 32), (0, 2, 3))]:
        np.testing.assert_allclose(td.mean(td.full(shape, 0.1), axis=axes), 0.1, rtol=4e-15)


@pytest.mark.sampled(xla=1)
@pytest.mark.parametrize("values", [[1e20, 2e20, 3e20], [1e6, 1e6 + 0.0625, 1e6 + 0.0625], [3e30] * 3])
def test_layer_norm_takes_any_scale_and_offset(device, values):
    x = np.array(values, np.float32)
    expected = torch.nn.functional.layer_norm(torch.from_numpy(x).double(), (3,))
    np.testing.assert_allclose(td.layer_norm(td.asarray(x)), expected, atol=1e-6)


def test_missing_values_do_not_cost_accuracy(device):
    data = np.full((300_000, 2), 2.813e25, np.float32)
    x = td.asarray(np.ma.array(data, mask=np.arange(data.size).reshape(data.shape) % 7 == 0))
    assert td.mean(x, axis=0).tolist() == data[0].tolist()
    assert td.std(x, axis=0).tolist() == [0, 0]
    pair = td.asarray(np.ma.array([3e30, np.inf, -4e30], mask=[0, 1, 0], dtype=np.float32))
    found = td.std(pair), td.linalg.vector_norm(pair), td.linalg.vector_norm(pair, ord=3)
    np.testing.assert_allclose([y.item() for y in found], [3.5e30, 5e30, 91 ** (1 / 3) * 1e30], rtol=1e-6)


@pytest.mark.sampled(xla=1)
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.complex64, np.int64], ids=str)
def test_other_dtypes_are_summed_accurately_too(device, dtype):
    skip_unless_supported(device, dtype)
    value = {np.complex64: 281.3 + 0.1j, np.int64: 1_700_000_000_123_456_000}.get(dtype, 281.3)
    data = np.full((400_001, 2), value, dtype)
    x = td.asarray(data)
    np.testing.assert_allclose(td.mean(x, axis=0).tolist(), [data[0, 0].item()] * 2, rtol=4e-15)
    assert td.std(x, axis=0).tolist() == [0, 0]


def test_a_mean_does_not_overflow_where_the_sum_would(device):
    assert td.mean(td.full((3, 2), 3e38, dtype=td.float32), axis=0).tolist() == [float(np.float32(3e38))] * 2


def test_a_product_does_not_overflow_on_its_way(device):
    found = td.prod(td.asarray([1e30, 1e30, 1e-30, 1e-30], dtype=td.float32))
    assert found.item() == pytest.approx(1, rel=3e-7)


@pytest.mark.sampled(xla=1)
@pytest.mark.parametrize("size", [5, 10_000])
def test_infinities_and_nan_reach_the_result(device, size):
    data = np.ones((size, 4))
    data[1], data[2, 2] = [np.inf, -np.inf, np.inf, np.nan], -np.inf
    for x, axis in ((data, 0), (data.T.copy(), 1)):
        for ours, numpys in ((td.sum, np.sum), (td.std, np.std), (td.linalg.vector_norm, np.linalg.vector_norm)):
            np.testing.assert_array_equal(ours(td.asarray(x), axis=axis), numpys(x, axis=axis))


@pytest.mark.sampled(2, xla=0)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float32, 1e19), (np.float32, 1e-30), (np.float32, 4e37), (np.float64, 1e200), (np.float64, 1e-200)],
)
def test_norms_and_their_gradients_neither_overflow_nor_underflow(device, dtype, scale):
    """A norm scales with its argument and its gradient does not, so PyTorch can give both at an ordinary scale."""
    vector, matrix = np.array([3.0, -4.0]), np.array([[3.0, 1.0], [-1.5, 4.0]])
    cases = [
        *[("vector_norm", vector, {"ord": order}) for order in (2, 1, 3, 50, -2, math.inf)],
        *[("matrix_norm", matrix, {"ord": order}) for order in ("fro", "nuc", 2, -2, 1, math.inf)],
        ("std", vector, {"correction": 1}),
    ]
    for name, values, options in cases:
        ours, theirs = (getattr(library if name == "std" else library.linalg, name) for library in (td, torch))
        ordinary = torch.tensor(values, requires_grad=True)
        expected = theirs(ordinary, **options)
        expected.backward()
        found, gradient = td.value_and_grad(lambda x: ours(x, **options))((values * scale).astype(dtype))  # noqa: B023
        case = f"{name} with {options}"
        np.testing.assert_allclose(found.item() / scale, expected.item(), rtol=1e-6, err_msg=case)
        np.testing.assert_allclose(gradient, ordinary.grad, rtol=2e-5, atol=1e-6, err_msg=case)


def test_complex_norms_and_the_gradient_of_atan2_do_not_overflow(device):
    z = td.asarray([3e19j, 4e19], dtype=td.complex64)
    assert td.linalg.vector_norm(z).item() == pytest.approx(5e19, rel=1e-6)
    assert abs(z.sum()).item() == pytest.approx(5e19, rel=1e-6)
    slope = td.grad(lambda y: td.atan2(y, 4e19))(td.asarray(3e19, dtype=td.float32))
    assert slope.item() == pytest.approx(4e19 / 25e38, rel=1e-6, abs=0)


def test_the_gradients_of_a_broadcast_and_of_repeated_positions_add_up(device):
    count, tenth = 600_000, float(np.float32(0.1))
    weights, positions = td.zeros(2, dtype=td.float32), td.arange(count) % 2
    broadcast = td.grad(lambda w: td.sum((td.zeros((count, 2), dtype=td.float32) + w) * 0.1))(weights)
    alternating = td.grad(lambda w: td.sum(w[positions] * 0.1))(weights)
    running = td.grad(lambda x: td.sum(td.cummin(x, 0).values * 0.1))(td.arange(count, dtype=td.float32))
    np.testing.assert_allclose(broadcast, tenth * count, rtol=3e-7)
    np.testing.assert_allclose(alternating, tenth * count / 2, rtol=1e-6)
    np.testing.assert_allclose(running[0], tenth * count, rtol=1e-6)


def test_a_dot_product_counts_past_two_to_the_24(device):
    ones = td.ones(20_000_000, dtype=td.float32)
    assert (ones @ ones).item() == 20_000_000


@pytest.mark.sampled(1, xla=0)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_over_a_long_dim_stay_accurate(device, dtype):
    length = 300_007
    a, b = td.full((length, 2), 0.1, dtype=dtype), td.full((length, 2), 1.3, dtype=dtype)
    expected = float(Fraction(float(dtype(0.1))) * Fraction(float(dtype(1.3))) * length)
    found = {
        "vector by vector": a[:, 0] @ b[:, 0],
        "vector by matrix": a[:, 0] @ b,
        "matrix by vector": td.contiguous(a.T) @ b[:, 0],
        "matrix by matrix": a.T @ b,
        "stack by matrix": td.stack([a.T, a.T]) @ b,
        "vecdot": td.vecdot(a, b, axis=0),
        "tensordot": td.tensordot(a, b, axes=2) / 2,
        "einsum of two": td.einsum("ij,ij->j", a, b),
        "einsum of one": td.einsum("ij->j", a * b),
    }
    for name, result in found.items():
        np.testing.assert_allclose(result, expected, rtol=48 * np.finfo(dtype).eps, err_msg=name)


def test_splitting_a_product_keeps_each_term_in_its_place(device):
    """Small integers add exactly in any order."""
    rng, length = np.random.default_rng(0), 9_001
    for left, right in [((), ()), ((3,), ()), ((), (2,)), ((2, 1, 3), (2,)), ((1,), (1,))]:
        for stack in [(), (4,)][: 1 + len(right)]:
            a, b = rng.integers(-5, 6, (*left, length)), rng.integers(-5, 6, (*stack, length, *right))
            assert (td.asarray(a, dtype=td.float32) @ td.asarray(b, dtype=td.float32)).tolist() == (a @ b).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_default_sum_kernel_that_cuda_uses_is_accurate_with_numpy_too(dtype):
    backend, x = CpuBackend(BufferPool(0)), np.full((500_001, 2), 281.3, dtype)
    result = TensorType((2,), np.dtype(dtype))
    found = array_api.FUNCTIONS["sum"](backend.arrays, result, x=x, dtype=None, axis=0, keepdims=False)
    backend.close()
    np.testing.assert_allclose(found, math.fsum(x[:, 0]), rtol=16 * np.finfo(np.float64).eps)
