"""Reductions, sorts and searches."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from jax import numpy as jnp

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import OPS
from tensord.spec.ops.sorting import COMPARISON
from tensord.spec.sizes import wrap_axes
from tensord.spec.tensor import Axes
from tensord_service.backends.xla.lowerings.casts import cast, working
from tensord_service.backends.xla.lowerings.elementwise import staged
from tensord_service.backends.xla.lowerings.indexing import in_range
from tensord_service.backends.xla.lowerings.table import Lowering, Native, Site
from tensord_service.kernels.accumulation import FAN_IN, split
from tensord_service.kernels.overrides.arrays import cast_summand


def _sum(at: Site, x: Native, dtype: DType | None, axis: Axes, keepdims: bool) -> Native:
    if not dtypes.is_inexact(at.dtype):
        return jnp.sum(cast(x, at.dtype), axis, at.dtype, keepdims=keepdims)
    return double_sum(cast_summand(x, at.dtype), wrap_axes(axis, x.ndim), dtypes.to_double(at.dtype)).reshape(at.shape)


def double_sum(x: Native, axes: Sequence[int], accumulator: DType) -> Native:
    """Sum in double precision. XLA adds more than `FAN_IN` terms in a tree by itself, but fuses no cast into that.

    So short groups are added first, which saves a wide copy of `x`. More than `FAN_IN` groups are left, because XLA
    would fuse two short reductions into one loop that it cannot vectorize.
    """
    add = partial(jnp.sum, dtype=accumulator)
    if x.dtype == accumulator:  # XLA would add the terms of several short dims one after another
        return jnp.squeeze(reduce(partial(add, keepdims=True), sorted(axes, reverse=True), x), axes)
    axis = max(axes, key=x.shape.__getitem__, default=None)
    if axis is None or (size := min(x.shape[axis] // (FAN_IN + 1), FAN_IN)) < 2:
        return add(x, axes)
    groups, remainder = split(jnp, x, axis, x.shape[axis] // size, size)
    total = add(add(groups, axis + 1), axes)
    return total if remainder is None else total + add(remainder, axes)


def _prod(at: Site, x: Native, dtype: DType | None, axis: Axes, keepdims: bool) -> Native:
    return jnp.prod(cast(x, at.dtype), axis, dtypes.to_double(at.dtype), keepdims=keepdims)


def _by_name(name: str, at: Site, x: Native, **settings: Any) -> Native:
    return getattr(jnp, name)(cast(x, dtypes.bool_) if at.dtype == dtypes.bool_ else working(x), **settings)


def _searchsorted(at: Site, x1: Native, x2: Native, side: str, sorter: Native, computed: DType) -> Native:
    if sorter is not None and x1.size:
        x1 = x1[in_range(at, sorter, 0, x1.size)]
    dtype = dtypes.compute_dtype(computed)
    return jnp.searchsorted(cast(x1, dtype), cast(x2, dtype), side=side)


def _isin(at: Site, x1: Native, x2: Native, invert: bool, computed: DType) -> Native:
    """JAX's default compares every pair."""
    dtype = dtypes.compute_dtype(computed)
    return jnp.isin(cast(x1, dtype), cast(x2, dtype), invert=invert, method="binary_search")


LOWERINGS = {
    "sum": Lowering(_sum),
    "prod": Lowering(_prod),
    **{
        name: Lowering(partial(_by_name, name))
        for name in ("max", "min", "argmax", "argmin", "any", "all", "sort", "argsort")
    },
    "searchsorted": Lowering(
        _searchsorted, partial(staged, OPS["searchsorted"], COMPARISON), lambda given: given["sorter"] is not None
    ),
    "isin": Lowering(_isin, partial(staged, OPS["isin"], COMPARISON)),
}
