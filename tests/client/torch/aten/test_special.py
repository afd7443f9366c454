"""The special functions on the device, against SciPy in float64 and against eager PyTorch at their special cases."""

import numpy as np
import pytest
import scipy.special
import torch
from torch import special

from tests.client.torch.aten.eager import assert_as_eager, extreme_values, on_device

_RNG = np.random.default_rng(0)
LINE = np.concatenate([_RNG.uniform(-30, 30, 300), _RNG.uniform(-3, 3, 300), 10 ** _RNG.uniform(-20, 20, 200)])
SHAPES = 10 ** _RNG.uniform(-6, 5, 1000)
NEAR_SHAPES = abs(SHAPES + 4 * np.sqrt(SHAPES) * _RNG.normal(size=1000))
POINTS = {
    **dict.fromkeys(("erfc", "erfcx", "log_ndtr", "gammaln", "digamma", "i0", "i0e", "i1", "i1e"), (LINE,)),
    "erfinv": (np.tanh(LINE),),
    "ndtri": (np.concatenate([10 ** _RNG.uniform(-37, 0, 300), 10 ** _RNG.uniform(-300, 0, 300), _RNG.random(300)]),),
    "zeta": (1 + 10 ** _RNG.uniform(-3, 2, 500), 10 ** _RNG.uniform(-2, 4, 500)),
    "gammainc": (SHAPES, NEAR_SHAPES),
    "gammaincc": (SHAPES, NEAR_SHAPES),
}


@pytest.mark.sampled(14)
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-11), (torch.float32, 3e-7)])
@pytest.mark.parametrize("name", POINTS)
def test_a_special_function_has_the_precision_of_its_dtype(tensord_device, name, dtype, rtol):
    points = [torch.tensor(x, dtype=dtype) for x in POINTS[name]]
    expected = torch.tensor(getattr(scipy.special, name)(*[x.double().numpy() for x in points])).to(dtype)
    [found] = on_device(tensord_device, getattr(special, name), *points)
    limits = torch.finfo(dtype)
    atol = 16 * limits.eps if name in ("gammaln", "digamma") else limits.tiny  # These cross zero.
    is_usual = expected.abs() < limits.max / 100
    torch.testing.assert_close(found[is_usual], expected[is_usual], rtol=rtol, atol=atol)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "name", [*[name for name, points in POINTS.items() if len(points) == 1], "spherical_bessel_j0"]
)
def test_a_special_function_at_poles_and_infinities(tensord_device, name, dtype):
    assert_as_eager(tensord_device, getattr(special, name), extreme_values(dtype), rtol=1e-5, atol=1e-30)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("kind", ["bessel_j", "bessel_y", "modified_bessel_k", "scaled_modified_bessel_k"])
def test_a_bessel_function_agrees_with_eager(tensord_device, kind, order, dtype):
    x = torch.cat([extreme_values(dtype), torch.tensor(LINE[:600], dtype=dtype)])
    x = x[(x.abs() < 1e6) | ~x.isfinite()]  # Beyond that, the phase is lost in rounding.
    assert_as_eager(tensord_device, getattr(special, f"{kind}{order}"), x)


@pytest.mark.parametrize("n", [0, 1, 2, 5])
def test_polygamma_on_both_sides_of_zero(tensord_device, n):
    x = torch.tensor([0, 1e-3, 0.4, 1, 7.5, 300, -0.3, -2.75, -40.1, torch.nan], dtype=torch.float64)
    assert_as_eager(tensord_device, lambda x: torch.polygamma(n, x), x)


@pytest.mark.parametrize("function", [special.gammainc, special.gammaincc, special.zeta])
def test_a_function_of_two_operands_at_the_ends_of_its_domain(tensord_device, function):
    values = torch.tensor([-2.5, -1, 0, 0.5, 1, 2, 3, 40], dtype=torch.float64)
    assert_as_eager(tensord_device, function, values[:, None], values)
