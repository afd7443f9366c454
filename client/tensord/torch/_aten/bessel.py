"""Lowerings of the Bessel functions of order 0 and 1. Each computes in float64."""

import math
from typing import Any

import torch
from torch import special

import tensord as td
from tensord.spec.tensor import Tensor
from tensord.torch._aten.approximations import Approximation
from tensord.torch._aten.special import lowers_in_double
from tensord.torch._aten.table import Output


class _Modified:
    """The modified Bessel functions I and K of one order. They are polynomials in `x` near 0, and in `1 / x` beyond."""

    def __init__(self, order: int) -> None:
        self._order = order
        scaled_i = getattr(special, f"i{order}e")
        scaled_k = getattr(special, f"scaled_modified_bessel_k{order}")
        self._near_i = Approximation(lambda x: scaled_i(x) / x**order, 0, 8, 29)
        self._far_i = Approximation(lambda u: scaled_i(1 / u) / u.sqrt(), 0, 1 / 8, 24)

        def smooth_part_of_k(x: torch.Tensor) -> Any:
            return (scaled_k(x) / x.exp() + (-1) ** order * x.log() * scaled_i(x) * x.exp()) * x**order

        self._near_k = Approximation(smooth_part_of_k, 0, 2, 17)
        self._far_k = Approximation(lambda u: scaled_k(1 / u) / u.sqrt(), 0, 1 / 2, 24)

    def scaled_i(self, out: Output, x: Tensor) -> Tensor:
        magnitude = abs(x)
        near, far = self._near_i(out, magnitude), self._far_i(out, 1 / magnitude) / td.sqrt(magnitude)
        if self._order:
            near, far = near * x, td.copysign(far, x)
        return td.where(magnitude <= 8, near, far)

    def i(self, out: Output, x: Tensor) -> Any:
        return self.scaled_i(out, x) * td.exp(abs(x))

    def scaled_k(self, out: Output, x: Tensor) -> Tensor:
        smooth, singular = self._near_k(out, x), td.log(x) * self.i(out, x)
        near = (smooth / x + singular if self._order else smooth - singular) * td.exp(x)
        return td.where(x == 0, math.inf, td.where(x <= 2, near, self._far_k(out, 1 / x) / td.sqrt(x)))

    def k(self, out: Output, x: Tensor) -> Any:
        return self.scaled_k(out, x) * td.exp(-x)


class _Oscillating:
    """The Bessel functions J and Y of one order. Beyond 5, they are waves whose amplitudes depend on `1 / x`."""

    def __init__(self, order: int) -> None:
        self._order, self._phase = order, (2 * order + 1) * math.pi / 4
        j, y = (getattr(special, f"bessel_{kind}{order}") for kind in "jy")
        self._near_j = Approximation(lambda x: j(x) / x**order, 0, 5, 21)
        self._near_y = Approximation(lambda x: (y(x) - 2 / math.pi * x.log() * j(x)) * x**order, 0, 5, 21)

        def amplitude(x: torch.Tensor) -> Any:
            return torch.complex(j(x), y(x)) * torch.polar(x.sqrt(), self._phase - x)

        self._far = (
            Approximation(lambda u: amplitude(1 / u).real, 0, 1 / 5, 24),
            Approximation(lambda u: amplitude(1 / u).imag, 0, 1 / 5, 24),
        )

    def _waves(self, out: Output, x: Tensor) -> tuple[Any, Any]:
        real, imag = (part(out, 1 / x) / td.sqrt(x) for part in self._far)
        cosine, sine = td.cos(x - self._phase), td.sin(x - self._phase)
        return real * cosine - imag * sine, real * sine + imag * cosine

    def _j_near_zero(self, out: Output, x: Tensor) -> Any:
        return self._near_j(out, x) * x if self._order else self._near_j(out, x)

    def j(self, out: Output, x: Tensor) -> Any:
        magnitude = abs(x)
        value = td.where(magnitude <= 5, self._j_near_zero(out, magnitude), self._waves(out, magnitude)[0])
        return td.where(x < 0, -value, value) if self._order else value

    def y(self, out: Output, x: Tensor) -> Tensor:
        smooth = self._near_y(out, x) / x if self._order else self._near_y(out, x)
        near = smooth + td.log(x) * self._j_near_zero(out, x) * (2 / math.pi)
        return td.where(x == 0, -math.inf, td.where(x <= 5, near, self._waves(out, x)[1]))


for _order, _name in enumerate(("i0", "special_i1")):
    _modified, _oscillating = _Modified(_order), _Oscillating(_order)
    lowers_in_double(f"special_i{_order}e")(_modified.scaled_i)
    lowers_in_double(f"{_name} special_modified_bessel_i{_order}")(_modified.i)
    lowers_in_double(f"special_scaled_modified_bessel_k{_order}")(_modified.scaled_k)
    lowers_in_double(f"special_modified_bessel_k{_order}")(_modified.k)
    lowers_in_double(f"special_bessel_j{_order}")(_oscillating.j)
    lowers_in_double(f"special_bessel_y{_order}")(_oscillating.y)


@lowers_in_double("special_spherical_bessel_j0")
def _spherical_bessel_j0(out: Output, x: Tensor) -> Tensor:
    return td.where(x == 0, 1, td.where(td.isinf(x), 0, td.sin(x) / x))
