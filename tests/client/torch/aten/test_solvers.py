"""Linear algebra and Fourier transforms, on the device and compiled: larger matrices, failures and gradients."""

import pytest
import torch
from torch import linalg

import tensord as td
from tests.client.torch.aten.eager import assert_as_eager, on_device, with_gradients


def _positive_definite(x):
    return x @ x.mH + torch.eye(x.shape[-1], device=x.device)


FUNCTIONS = {
    "det": lambda x: linalg.det(x / 3) + linalg.det(x.mT / 4),
    "slogdet": lambda x: linalg.slogdet(x).logabsdet * linalg.slogdet(x.mT).sign,
    "inv": linalg.inv,
    "solve": lambda x: linalg.solve(x, x[0].exp(), left=False) + linalg.solve(x, x[0, 0])[:, None],
    "lu": lambda x: linalg.lu(x[..., :7])[1] @ linalg.lu(x[:, :7])[2],
    "lu_solve": lambda x: linalg.lu_solve(*linalg.lu_factor(x), x[0], adjoint=True),
    "cholesky": lambda x: linalg.cholesky(_positive_definite(x), upper=True),
    "cholesky_inverse": lambda x: torch.cholesky_inverse(linalg.cholesky(_positive_definite(x))),
    "qr": lambda x: linalg.qr(x[..., :5]).R.abs(),
    "eigh": lambda x: linalg.eigh(x + x.mH, "U").eigenvectors.abs(),
    "svdvals": linalg.svdvals,
    "pinv": lambda x: linalg.pinv(x[..., :4]),
    "matrix_exp": linalg.matrix_exp,
    "fft": lambda x: torch.fft.irfft2(torch.fft.rfft2(x.real) * torch.fft.fft(x, norm="ortho")[..., :7], s=(13, 13)),
}


@pytest.mark.sampled(7)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_those_of_eager(tensord_device, name, dtype):
    assert_as_eager(tensord_device, with_gradients(FUNCTIONS[name]), torch.randn(2, 13, 13, dtype=dtype))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_compiled_function_gives_the_values_of_eager(remote, name, dynamic):
    x = torch.randn(2, 13, 13, dtype=torch.float64)
    torch.testing.assert_close(remote(FUNCTIONS[name], fullgraph=True, dynamic=dynamic)(x), FUNCTIONS[name](x))


@pytest.mark.parametrize("shape", [(6, 4), (2, 3, 5), (0, 3)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_householder_reflections_are_those_of_lapack(tensord_device, shape, dtype):
    x = torch.randn(shape, dtype=dtype)
    x[..., 1] = 0
    assert_as_eager(tensord_device, lambda x: (*torch.geqrf(x), torch.ormqr(*torch.geqrf(x), x, transpose=True)), x)


def _with_failures():
    x = torch.eye(5).repeat(4, 1, 1)
    x[1, 3, 3], x[2, 0, 0], x[2, 4, 4], x[3, 2, 2] = 0, 0, 0, -1
    return x


@pytest.mark.parametrize(
    "function", [linalg.cholesky_ex, linalg.inv_ex, linalg.lu_factor_ex, lambda x: linalg.solve_ex(x, x)]
)
def test_a_failure_is_reported_in_info_and_spares_the_other_matrices(tensord_device, function):
    assert_as_eager(tensord_device, lambda x: (function(x).info, function(x)[0][0]), _with_failures())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.cholesky, "minor of order 4 is not positive-definite"),
        (linalg.inv, "singular"),
        (lambda x: linalg.solve(x, x), "singular"),
        (lambda x: linalg.inv_ex(x, check_errors=True), "singular"),
        (torch.cholesky_inverse, "no inverse"),
    ],
)
def test_a_failure_is_raised_at_the_call(tensord_device, function, message):
    x = _with_failures().to(tensord_device)
    with pytest.raises(td.LinAlgError, match=message):
        function(x)[0].cpu() if function is torch.cholesky_inverse else function(x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_compiled_function_raises_the_failure(remote, requires_grad):
    with pytest.raises(td.LinAlgError, match="singular"):
        remote(linalg.inv, fullgraph=True)(_with_failures().requires_grad_(requires_grad))


@pytest.mark.full
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_compiled_function_gives_the_gradients_of_eager(remote, name):
    x, function = torch.randn(2, 13, 13, dtype=torch.float64), FUNCTIONS[name]
    torch.testing.assert_close(with_gradients(remote(function, fullgraph=True))(x), with_gradients(function)(x))


def test_a_singular_matrix_has_a_determinant_of_zero(tensord_device):
    assert_as_eager(tensord_device, lambda x: (linalg.det(x), linalg.slogdet(x), torch.logdet(x)), _with_failures())


def test_the_exponential_keeps_small_elements_beside_large_ones(tensord_device):
    rates = torch.tensor([[-1e12, -50, 1e-3, 600], [0, 1, -1, 1e-20]], dtype=torch.float64)
    [found] = on_device(tensord_device, linalg.matrix_exp, rates.diag_embed())
    torch.testing.assert_close(found, rates.exp().diag_embed(), rtol=1e-11, atol=0)


@pytest.mark.parametrize("driver", ["gelsd", "gelss"])
@pytest.mark.parametrize("rank", [2, 3])
def test_least_squares_has_residuals_only_at_full_rank(tensord_device, driver, rank):
    a = torch.randn(6, rank, dtype=torch.float64) @ torch.randn(rank, 3, dtype=torch.float64)
    assert_as_eager(tensord_device, lambda a, b: linalg.lstsq(a, b, driver=driver), a, torch.randn(6, 2).double())


@pytest.mark.parametrize("function", [linalg.svdvals, linalg.eigvalsh, linalg.qr, linalg.inv, linalg.det])
def test_an_integer_matrix_is_refused(tensord_device, function):
    with pytest.raises(RuntimeError, match="float"):
        function(torch.eye(2, dtype=torch.int64, device=tensord_device))
