"""Kernels that create a tensor from a few numbers."""

from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.tensor import TensorType
from tensord_service.kernels.namespace import Function, Namespace, Native


def _full(ns: Namespace, result: TensorType, fill_value: Any, **settings: Any) -> Native:
    filled = ns.xp.broadcast_to(ns.cast(fill_value, result.dtype), result.shape)
    return ns.xp.asarray(filled, copy=True)


def arange_parameters(result: TensorType, start: float, stop: float | None, step: float) -> tuple[float, float, DType]:
    """Return the first element and the step of an `arange`, and the dtype in which to compute with them."""
    start = 0 if stop is None else start
    if not (isinstance(start, int) and isinstance(step, int) and result.dtype in dtypes.INTEGERS):
        return float(start), float(step), dtypes.float64
    # Use int64 arithmetic that wraps around, because uint64 has values that int64 lacks.
    start, step = ((number + 2**63) % 2**64 - 2**63 for number in (start, step))
    return start, step, dtypes.int64


def arange(ns: Namespace, result: TensorType, dtype: Any, offset: int = 0, **bounds: Any) -> Native:
    """Compute a range. With `offset`, compute only the part of it that starts at that position."""
    start, step, computed = arange_parameters(result, **bounds)
    if (start, step, computed) == (0, 1, dtypes.int64):
        return ns.arange(offset + result.shape[0], offset)
    # Keep this one expression, so that NumPy reuses the unnamed temporary.
    return ns.arange(offset + result.shape[0], offset, computed) * step + start


FUNCTIONS: dict[str, Function] = {"full": _full, "arange": arange}
