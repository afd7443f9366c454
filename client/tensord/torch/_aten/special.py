"""Lowerings of the error functions and their inverses. Each computes in float64."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import special

import tensord as td
from tensord.spec import dtypes
from tensord.spec.ops.elementwise import ordered
from tensord.spec.tensor import Tensor
from tensord.torch._aten.approximations import Approximation
from tensord.torch._aten.operands import as_tensor
from tensord.torch._aten.table import Output, lowers

F = TypeVar("F", bound=Callable[..., Any])

_ROOT_2 = math.sqrt(2)


def to_double(out: Output, x: Any) -> Tensor:
    """Round an operand to the result's dtype, as PyTorch does, and then widen it."""
    ordered(x.dtype if isinstance(x, Tensor) else out.dtype)
    return as_tensor(out, x).astype(dtypes.float64, copy=False)


def lowers_in_double(names: str) -> Callable[[F], F]:
    """Register a lowering whose arguments are all operands. It gets them as float64 tensors."""

    def register(function: F) -> F:
        lowers(names)(lambda out, *operands: function(out, *[to_double(out, x) for x in operands]))
        return function

    return register


# This is (x + 0.5) * erfcx(x), as a function of 1 / (x + 4).
_ERFCX = Approximation(lambda u: (1 / u - 3.5) * special.erfcx(1 / u - 4), 0, 0.25, 24)


def _erfcx_of_magnitude(out: Output, x: Tensor) -> Any:
    magnitude = abs(x)
    return _ERFCX(out, 1 / (magnitude + 4)) / (magnitude + 0.5)


@lowers_in_double("special_erfcx")
def _erfcx(out: Output, x: Tensor) -> Tensor:
    scaled = _erfcx_of_magnitude(out, x)
    return td.where(x < 0, 2 * td.exp(x * x) - scaled, scaled)


@lowers_in_double("erfc")
def _erfc(out: Output, x: Tensor) -> Tensor:
    tail = td.exp(-x * x) * _erfcx_of_magnitude(out, x)
    return td.where(abs(x) < 0.5, 1 - td.erf(x), td.where(x < 0, 2 - tail, tail))


@lowers_in_double("special_log_ndtr")
def _log_ndtr(out: Output, x: Tensor) -> Tensor:
    scaled, exponent = _erfcx_of_magnitude(out, x / _ROOT_2) / 2, x * x * -0.5
    return td.where(x < 0, td.log(scaled) + exponent, td.log1p(-scaled * td.exp(exponent)))


def _inverse_ratio(w: torch.Tensor) -> torch.Tensor:
    """Return `erfinv(y) / y` for `w = -log(1 - y * y)`, also where `y` rounds to 1."""
    y = torch.sqrt(-torch.expm1(-w))
    return torch.where(w < 1, torch.erfinv(y), special.ndtri(torch.exp(-w) / (2 + 2 * y)) / -_ROOT_2) / y


_INVERSE_CENTER = Approximation(_inverse_ratio, 0, 6, 24)
_INVERSE_TAIL = Approximation(lambda v: _inverse_ratio(v.exp()) / (v / 2).exp(), math.log(6), math.log(700), 36)


def _erfinv_from(out: Output, y: Tensor, complement: Tensor) -> Any:
    """Return `erfinv(y)`, given also `1 - y * y`, which keeps its precision in the tails."""
    w = -td.log(complement)
    tail = td.where(w == math.inf, w, _INVERSE_TAIL(out, td.log(w)) * td.sqrt(w))
    return y * td.where(w < 6, _INVERSE_CENTER(out, w), tail)


@lowers_in_double("erfinv")
def _erfinv(out: Output, y: Tensor) -> Any:
    return _erfinv_from(out, y, (1 - y) * (1 + y))


@lowers_in_double("special_ndtri")
def _ndtri(out: Output, p: Tensor) -> Any:
    return _erfinv_from(out, 2 * p - 1, 4 * p * (1 - p)) * _ROOT_2
