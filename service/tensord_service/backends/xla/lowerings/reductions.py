"""Reductions, sorts and searches."""

from functools import partial
from typing import Any

from jax import numpy as jnp

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops.sorting import COMPARISON
from tensord.spec.sizes import wrap_axes
from tensord.spec.tensor import Axes
from tensord_service.backends.accumulation import accurate_sum
from tensord_service.backends.defaults.arrays import summand
from tensord_service.backends.xla.lowerings.casts import cast, working
from tensord_service.backends.xla.lowerings.elementwise import staged
from tensord_service.backends.xla.lowerings.indexing import in_range
from tensord_service.backends.xla.lowerings.table import Lowering, Native, Site


def _sum(at: Site, x: Native, dtype: DType | None, axis: Axes, keepdims: bool) -> Native:
    """XLA fuses a cast only into a short reduction, so the tree also saves a float64 copy of the operand."""
    if not dtypes.is_inexact(at.dtype):
        return jnp.sum(cast(x, at.dtype), axis, at.dtype, keepdims=keepdims)
    return accurate_sum(jnp, summand(x, at.dtype), wrap_axes(axis, x.ndim), dtypes.double(at.dtype)).reshape(at.shape)


def _prod(at: Site, x: Native, dtype: DType | None, axis: Axes, keepdims: bool) -> Native:
    return jnp.prod(cast(x, at.dtype), axis, dtypes.double(at.dtype), keepdims=keepdims)


def _by_name(name: str, at: Site, x: Native, **settings: Any) -> Native:
    return getattr(jnp, name)(cast(x, dtypes.bool_) if name in ("any", "all") else working(x), **settings)


def _searchsorted(at: Site, x1: Native, x2: Native, side: str, sorter: Native, computed: DType) -> Native:
    if sorter is not None and x1.size:
        x1 = x1[in_range(at, sorter, 0, x1.size)]
    dtype = dtypes.working(computed)
    return jnp.searchsorted(cast(x1, dtype), cast(x2, dtype), side=side)


def _isin(at: Site, x1: Native, x2: Native, invert: bool, computed: DType) -> Native:
    """JAX's default compares every pair."""
    dtype = dtypes.working(computed)
    return jnp.isin(cast(x1, dtype), cast(x2, dtype), invert=invert, method="binary_search")


LOWERINGS = {
    "sum": Lowering(_sum),
    "prod": Lowering(_prod),
    **{
        name: Lowering(partial(_by_name, name))
        for name in ("max", "min", "argmax", "argmin", "any", "all", "sort", "argsort")
    },
    "searchsorted": Lowering(
        _searchsorted, partial(staged, "searchsorted", COMPARISON), lambda given: given["sorter"] is not None
    ),
    "isin": Lowering(_isin, partial(staged, "isin", COMPARISON)),
}
