"""Reading and writing by index. XLA would clamp a position that is out of range, so each tensor of them is checked.

The integers and slices of a key select a window, whose corner is a parameter. The rest of the key applies inside that.
"""

from functools import partial
from typing import Any

import numpy as np
from jax import lax
from jax import numpy as jnp

from tensord.spec import dtypes
from tensord.spec.dtypes import Array
from tensord.spec.ops.definition import Arguments
from tensord.spec.ops.indexing import check_index, indexed_dims, selected_shape
from tensord.spec.sizes import Shape
from tensord.spec.tensor import Tensor, TensorType
from tensord_service.backends.xla.lowerings.casts import cast
from tensord_service.backends.xla.lowerings.table import Lowering, Native, Site, rounded
from tensord_service.kernels.accumulation import scatter_accumulator


def in_range(at: Site, positions: Native, dim: int, size: int) -> Native:
    """The positions, counted from the front. Should the check fail, they are still safe to use."""
    if positions.size:
        at.check(partial(_require_in_range, dim, size), jnp.stack([positions.min(), positions.max()]))
    positions = cast(positions, dtypes.int64)
    return jnp.clip(jnp.where(positions < 0, positions + size, positions), 0, max(size - 1, 0))


def _require_in_range(dim: int, size: int, extremes: Array) -> None:
    for position in extremes.tolist():
        check_index(position, dim, size)


def _stage(result: TensorType, given: dict[str, Any]) -> Arguments:
    shape, key = given["x"].shape, given["key"]
    corner: list[Any] = [0] * len(shape)
    window, inner, dims = list(shape), [], []
    for entry, span in zip(key, indexed_dims(shape, key), strict=False):
        if isinstance(entry, slice | int):
            size = shape[span.start]
            taken = range(size)[entry] if isinstance(entry, slice) else range(entry % size, entry % size + 1)
            low, high = sorted((taken[0], taken[-1])) if taken else (0, -1)
            window[span.start] = high + 1 - low
            corner[span.start] = np.int64(low) if window[span.start] < size else 0
            entry = slice(None, None, taken.step if len(taken) > 1 else 1) if isinstance(entry, slice) else 0
        inner.append(entry)
        dims.append(span.start)
    staged = {**given, "key": inner, "dims": dims, "corner": corner, "window": window}
    if "value" in given:
        staged.update(value=rounded(given["value"], result.dtype), selected=selected_shape(shape, key))
    return staged


def _checked(at: Site, x: Native, key: tuple[Any, ...], dims: tuple[int, ...]) -> tuple[Any, ...]:
    pairs = zip(key, dims, strict=True)
    return tuple([in_range(at, entry, d, x.shape[d]) if hasattr(entry, "dtype") else entry for entry, d in pairs])


def _starts(corner: tuple[Any, ...]) -> list[Native]:
    return [jnp.asarray(start, dtypes.int64) for start in corner]


def _inside(x: Native, corner: tuple[Any, ...], window: Shape) -> Native:
    return x if window == x.shape else lax.dynamic_slice(x, _starts(corner), window, allow_negative_indices=False)


def _getitem(at: Site, x: Native, key: Any, dims: Any, corner: Any, window: Shape) -> Native:
    key = _checked(at, x, key, dims)
    if 0 in at.shape or not x.size:
        return jnp.zeros(at.shape, at.dtype)
    return _inside(x, corner, window)[key]


def _setitem(
    at: Site, x: Native, key: Any, value: Native, dims: Any, corner: Any, window: Shape, selected: Shape | None
) -> Native:
    value = cast(value, x.dtype)
    if selected is None:  # one mask, and one value
        return jnp.where(key[0].reshape(*key[0].shape, *[1] * (x.ndim - key[0].ndim)), value, x)
    key = _checked(at, x, key, dims)
    if 0 in selected or not x.size:
        return x
    value = jnp.broadcast_to(value.reshape(value.shape[max(value.ndim - len(selected), 0) :]), selected)
    if any(hasattr(entry, "dtype") or (isinstance(entry, slice) and entry.step != 1) for entry in key):
        value = _inside(x, corner, window).at[key].set(value)
    value = value.reshape(window)
    return (
        value
        if window == x.shape
        else lax.dynamic_update_slice(x, value, _starts(corner), allow_negative_indices=False)
    )


def _stage_scatter(result: TensorType, given: dict[str, Any]) -> Arguments:
    return {**given, "src": rounded(given["src"], dtypes.compute_dtype(result.dtype))}


def _scatter_add(at: Site, x: Native, dim: int, index: Native, src: Native) -> Native:
    dim %= x.ndim
    key = [jnp.arange(size).reshape(size, *[1] * (x.ndim - 1 - d)) for d, size in enumerate(index.shape)]
    key[dim] = in_range(at, index, dim, x.shape[dim])
    if not (index.size and x.size):
        return x
    accumulator = scatter_accumulator(x.dtype, index.shape[dim])
    terms = cast(cast(src, dtypes.compute_dtype(x.dtype)), accumulator)
    return cast(x, accumulator).at[tuple(key)].add(jnp.broadcast_to(terms, index.shape))


def _has_positions(arguments: Arguments) -> bool:
    return any(isinstance(entry, Tensor) and entry.dtype != dtypes.bool_ for entry in arguments["key"])


LOWERINGS = {
    "getitem": Lowering(_getitem, _stage, _has_positions),
    "setitem": Lowering(_setitem, _stage, _has_positions),
    "scatter_add": Lowering(_scatter_add, _stage_scatter, lambda arguments: True),
}
