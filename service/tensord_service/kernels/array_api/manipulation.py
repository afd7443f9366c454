"""Kernels that cast, check, reshape, select or join elements without computing new values."""

import math
from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import checks
from tensord.spec.sizes import wrap_axes
from tensord.spec.tensor import TensorType
from tensord_service.kernels.namespace import Function, Namespace, Native


def _where(ns: Namespace, result: TensorType, condition: Native, x1: Any, x2: Any) -> Native:
    return ns.xp.where(ns.cast(condition, dtypes.bool_), ns.cast(x1, result.dtype), ns.cast(x2, result.dtype))


def _real(ns: Namespace, result: TensorType, x: Native) -> Native:
    return ns.xp.real(x) if ns.dtype_of(x) in dtypes.COMPLEXES else x


def _imag(ns: Namespace, result: TensorType, x: Native) -> Native:
    return ns.xp.imag(x) if ns.dtype_of(x) in dtypes.COMPLEXES else ns.zeros(result.shape, result.dtype)


def _make_complex(ns: Namespace, result: TensorType, real: Native, imag: Native) -> Native:
    """Build complex numbers as the sum of (real, -0.0) and (-0.0, imag), since adding -0.0 changes no number."""
    xp, dtype = ns.xp, result.dtype
    real, imag = (ns.cast(part, dtypes.real_of(dtype)) for part in (real, imag))
    magnitude = xp.abs(imag)
    # This product is (-0.0, -magnitude), except in the three cases that the loop fixes.
    negative_imag = ns.cast(-magnitude, dtype) * 1j
    for is_special, special in (
        (magnitude == 0, -0.0),
        (xp.isinf(magnitude), -math.inf),
        (xp.isnan(magnitude), math.nan),
    ):
        negative_imag = xp.where(is_special, ns.cast(complex(-0.0, special), dtype), negative_imag)
    return xp.add(xp.conj(ns.cast(real, dtype)), xp.where(xp.signbit(imag), negative_imag, xp.conj(negative_imag)))


def _concat(ns: Namespace, result: TensorType, arrays: tuple[Native, ...], axis: int | None) -> Native:
    """Join the arrays. Empty ones are left out, because their arbitrary strides must not decide the layout."""
    parts = [x for x in arrays if 0 not in x.shape] or arrays
    return ns.xp.concat([ns.cast(x, result.dtype) for x in parts], axis=axis)


def _check(
    ns: Namespace, result: TensorType, x: Native, condition: Native, message: str, code: str, value: Native
) -> Native:
    if not condition:
        number = float if value is not None and dtypes.is_inexact(ns.dtype_of(value)) else int
        checks.fail(message, code, None if value is None else number(ns.widen(value)))
    return x


def reinterpret(copy: Native, dtype: DType) -> Native:
    """View a new NumPy or CuPy vector as `dtype`. A bool must be 0 or 1, so other bytes are converted."""
    return copy.view(dtypes.uint8) != 0 if dtype == dtypes.bool_ else copy.view(dtype)


def _bitcast(ns: Namespace, result: TensorType, x: Native, dtype: DType) -> Native:
    """Go through the host, because the standard gives no access to the bits of a float."""
    return ns.from_host(reinterpret(ns.to_host(x).copy(), dtype))


FUNCTIONS: dict[str, Function] = {
    # The caller casts every result, and the standard has no memory layouts.
    **dict.fromkeys(("astype", "contiguous"), lambda ns, result, x, **settings: x),
    "reshape": lambda ns, result, x, **settings: ns.xp.reshape(x, result.shape),
    "broadcast_to": lambda ns, result, x, shape: ns.xp.broadcast_to(x, result.shape),
    "permute_dims": lambda ns, result, x, axes: ns.xp.permute_dims(x, wrap_axes(axes, x.ndim)),
    "where": _where,
    "real": _real,
    "imag": _imag,
    "make_complex": _make_complex,
    "concat": _concat,
    "check": _check,
    "bitcast": _bitcast,
}
