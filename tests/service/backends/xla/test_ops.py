"""Results that XLA's optimizations or its math functions would change. tests/ops runs every op's record on xla."""

import numpy as np
import pytest

import tensord as td

# What XLA's algebraic simplifier, its excess precision or YNNPACK would change. NumPy's IEEE 754 is the reference.
FUSED = {
    "log of exp": lambda xp, x: xp.log(xp.exp(x * 0 + 100)),
    "a quotient by a scalar": lambda xp, x: x / 3,
    "two quotients": lambda xp, x: x / (x + 1) / (x + 2),
    "the root of a square": lambda xp, x: xp.sqrt((x * 1e30) * (x * 1e30)),
    "the negative of a zero": lambda xp, x: -(x - x) + 0,
    "half precision": lambda xp, x: (x.astype("float16") + 2048) - 2048,
    "a cast there and back": lambda xp, x: x.astype("float16").astype("float32"),
    "NaN in a maximum": lambda xp, x: xp.sqrt(x - 0.01).max(),
    "NaN on the way to a sum": lambda xp, x: xp.maximum(xp.sqrt(x - 0.01), 0).sum(),
}


@pytest.mark.parametrize("name", FUSED)
def test_fusing_ops_changes_no_bit(service, name):
    x = np.random.default_rng(0).random((512, 512), np.float32)
    with np.errstate(all="ignore"):
        expected = FUSED[name](np, x)
    found = FUSED[name](td, td.asarray(x)).numpy()
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("op", "reference", "low", "high"),
    [("log1p", np.log1p, -1, 1), ("atanh", np.arctanh, -1, 1), ("sinh", np.sinh, -89, 89), ("cosh", np.cosh, -89, 89)],
)
def test_a_function_keeps_its_digits_over_its_whole_range(service, op, reference, low, high, dtype):
    x = np.random.default_rng(0).uniform(low, high, 20_000).astype(dtype)
    np.testing.assert_allclose(service.call(op, x=x), reference(x.astype(float)), rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("op", ["abs", "exp", "sqrt", "log", "arccos", "arctanh"])
def test_complex_functions_at_zeros_infinities_and_branch_cuts(service, op):
    parts = [0.0, -0.0, 1.5, -3, np.inf, -np.inf, np.nan]
    z = np.array([complex(real, imag) for real in parts for imag in parts])
    with np.errstate(all="ignore"):
        expected = getattr(np, op)(z)
    found = service.call(op.replace("arc", "a"), x=z)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(found), part(expected), rtol=1e-14)
    assert (np.signbit(found.imag) == np.signbit(expected.imag))[(z.imag == 0) & ~np.isnan(expected.imag)].all()


def test_an_integer_power_uses_every_bit_of_its_exponent(service):
    exponents = [0, 63, 64, 1000, 2**62 + 1]
    found = service.call("pow", x1=np.uint64([3] * 5), x2=np.uint64(exponents))
    assert found.tolist() == [pow(3, exponent, 2**64) for exponent in exponents]


def test_a_range_is_rounded_as_numpys_product_and_sum(service):
    found = service.call("arange", start=-0.3, stop=100, step=0.1)
    np.testing.assert_array_equal(found, np.arange(len(found)) * 0.1 - 0.3)
