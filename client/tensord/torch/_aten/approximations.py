"""Polynomials that approximate smooth functions, from which the special functions are built."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch.utils._python_dispatch import _disable_current_modes

from tensord.spec import dtypes
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output

# The terms that are left out of a polynomial for a result in single precision are smaller than this, relatively.
_SINGLE_TOLERANCE = 2e-9


def polynomial(coefficients: Sequence[Any], x: Tensor) -> Any:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


class Approximation:
    """A Chebyshev series for a function from `low` to `high`, whose `degree` is enough for float64.

    It is fitted at its first use to `function`, which takes a local float64 tensor and may use PyTorch's own kernels.
    """

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor], low: float, high: float, degree: int) -> None:
        self._function, self._degree = function, degree
        self._middle, self._radius = (high + low) / 2, (high - low) / 2

    @functools.cached_property
    def _series(self) -> Any:
        nodes = chebyshev.chebpts1(8 * self._degree)
        with _disable_current_modes():
            values = self._function(torch.from_numpy(self._middle + self._radius * nodes)).numpy()
        series = chebyshev.chebfit(nodes, values, self._degree)
        return series + chebyshev.chebfit(nodes, values - chebyshev.chebval(nodes, series), self._degree)

    def __call__(self, out: Output, x: Tensor) -> Any:
        """Approximate the function at float64 points in its range, as precisely as the result's dtype needs."""
        series = self._series
        if out.dtype != dtypes.float64:
            series = chebyshev.chebtrim(series, _SINGLE_TOLERANCE * np.abs(series).max())
        return polynomial(chebyshev.cheb2poly(series).tolist(), (x - self._middle) / self._radius)
