"""CuPy's Array API namespace, with the functions mended that differ from the standard's."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tensord.spec import dtypes


def mended(xp: Any) -> Any:
    return _having(
        xp,
        argmax=functools.partial(_position, xp, xp.argmax),
        argmin=functools.partial(_position, xp, xp.argmin),
        linalg=_having(xp.linalg, solve=functools.partial(_solve, xp)),
    )


def _having(module: Any, **functions: Any) -> SimpleNamespace:
    return SimpleNamespace(**(vars(module) | functions))


def _position(xp: Any, function: Callable[..., Any], x: Any, *, axis: int | None, keepdims: bool) -> Any:
    """Of several NaN, CuPy finds any, and not the first. A look at what it found is cheaper than another pass."""
    lines, along = (xp.reshape(x, (-1,)), 0) if axis is None else (x, axis)
    found = function(lines, axis=along, keepdims=True)
    if x.dtype in dtypes.FLOATS and xp.any(has_nan := xp.isnan(xp.take_along_axis(lines, found, axis=along))):
        found = xp.where(has_nan, xp.argmax(xp.isnan(lines), axis=along, keepdims=True), found)
    if not keepdims:
        return xp.squeeze(found, axis=along)
    return xp.reshape(found, (1,) * x.ndim) if axis is None else found


def _solve(xp: Any, a: Any, b: Any) -> Any:
    """CuPy does not broadcast the stacks. One matrix for a whole stack is factorized once."""
    if a.ndim == 2 and b.ndim > 2:
        rows = xp.moveaxis(b, -2, 0)
        solved = xp.linalg.solve(a, xp.reshape(rows, (len(rows), math.prod(rows.shape[1:]))))
        return xp.moveaxis(xp.reshape(solved, rows.shape), 0, -2)
    columns = b[:, None] if b.ndim == 1 else b
    stack = xp.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    solved = xp.linalg.solve(*[xp.broadcast_to(x, stack + x.shape[-2:]) for x in (a, columns)])
    return solved[..., 0] if b.ndim == 1 else solved
