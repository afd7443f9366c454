"""The derivatives of gamma and beta draws by their concentration, which `rsample` needs.

A draw `x` keeps its quantile, so its derivative is minus that of the distribution function, divided by the density.
That is an integral over either tail of the density, in the variable `log(x)` or `logit(x)`. It is taken over the tail
that falls away from `x`, by exp-sinh quadrature.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_STEP = 1 / 16
_FIRST, _LAST = -3.0, 2.0  # The nodes then run from about 1e-7 to 300 times the scale.


def _tail_integral(integrand: Callable[[Tensor], Tensor], scale: Tensor) -> Tensor:
    """Integrate from 0 to the infinity that has the sign of `scale`, which is about the distance of the decay."""
    u = torch.arange(_FIRST, _LAST, _STEP, dtype=scale.dtype, device=scale.device).reshape(-1, *[1] * scale.ndim)
    distances = scale * torch.exp(math.pi / 2 * u.sinh())
    return (integrand(distances) * distances * u.cosh()).sum(0) * (_STEP * math.pi / 2)


def _gamma_derivative(concentration: Tensor, draws: Tensor) -> Tensor:
    alpha, x = concentration.double(), draws.double()
    score = x.log() - alpha.digamma()

    def integrand(s: Tensor) -> Tensor:
        return torch.exp(alpha * s - x * s.expm1()) * (score + s)

    lower = -1 / ((alpha - x).relu() + torch.minimum(alpha, alpha.sqrt()))
    scale = torch.where(x < alpha + 1, lower, 1 / (x - alpha + x.sqrt()))
    return (x * _tail_integral(integrand, scale)).to(concentration.dtype)


def _beta_derivative(draws: Tensor, concentration: Tensor, total: Tensor) -> Tensor:
    """As in PyTorch, the derivative is divided by `1 - x`."""
    x, alpha, total = draws.double(), concentration.double(), total.double()
    score = x.log() - alpha.digamma() + total.digamma()

    def integrand(s: Tensor) -> Tensor:
        change = torch.logaddexp(x.log() + s, (-x).log1p())  # of the logarithm of 1 / (1 - x)
        return torch.exp(alpha * s - total * change) * (score + s - change)

    is_lower, beta = x < (alpha + 1) / (total + 2), total - alpha
    sign = torch.where(is_lower, -1, 1)
    rate = torch.minimum(torch.where(is_lower, alpha, beta), (alpha * beta / total).sqrt())
    return (x * _tail_integral(integrand, sign / ((sign * (total * x - alpha)).relu() + rate))).to(draws.dtype)


DECOMPOSITIONS = {
    torch.ops.aten._standard_gamma_grad.default: _gamma_derivative,
    torch.ops.aten._dirichlet_grad.default: _beta_derivative,
}
