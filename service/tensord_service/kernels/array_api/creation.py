"""Kernels that create a tensor from a few numbers."""

from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.tensor import TensorType
from tensord_service.kernels.namespace import Function, Namespace, Native


def _full(ns: Namespace, result: TensorType, fill_value: Any, **settings: Any) -> Native:
    spread = ns.xp.broadcast_to(ns.cast(fill_value, result.dtype), result.shape)
    return ns.xp.asarray(spread, copy=True)


def progression(result: TensorType, start: float, stop: float | None, step: float) -> tuple[float, float, DType]:
    """The first element and the step of an `arange`, and the dtype in which to compute with them."""
    start = 0 if stop is None else start
    if not (isinstance(start, int) and isinstance(step, int) and result.dtype in dtypes.INTEGERS):
        return float(start), float(step), dtypes.float64
    # Arithmetic that wraps, since uint64 has values that int64 lacks.
    start, step = ((number + 2**63) % 2**64 - 2**63 for number in (start, step))
    return start, step, dtypes.int64


def arange(ns: Namespace, result: TensorType, dtype: Any, offset: int = 0, **bounds: Any) -> Native:
    """With `offset`, the result is a part of the range, from that position on."""
    start, step, computed = progression(result, **bounds)
    if (start, step, computed) == (0, 1, dtypes.int64):
        return ns.arange(offset + result.shape[0], offset)
    return ns.arange(offset + result.shape[0], offset, computed) * step + start  # NumPy reuses an unnamed temporary


FUNCTIONS: dict[str, Function] = {"full": _full, "arange": arange}
