"""Reductions, sorts and searches."""

from functools import partial
from typing import Any

from jax import numpy as jnp

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops.sorting import COMPARISON
from tensord_service.backends.xla.lowerings.casts import cast, working
from tensord_service.backends.xla.lowerings.elementwise import staged
from tensord_service.backends.xla.lowerings.indexing import in_range
from tensord_service.backends.xla.lowerings.table import Lowering, Native, Site


def _accumulate(name: str, at: Site, x: Native, dtype: DType | None, **settings: Any) -> Native:
    x = working(cast(x, at.dtype))
    return getattr(jnp, name)(x, dtype=x.dtype, **settings)


def _by_name(name: str, at: Site, x: Native, **settings: Any) -> Native:
    return getattr(jnp, name)(cast(x, dtypes.bool_) if name in ("any", "all") else working(x), **settings)


def _searchsorted(at: Site, x1: Native, x2: Native, side: str, sorter: Native, computed: DType) -> Native:
    if sorter is not None and x1.size:
        x1 = x1[in_range(at, sorter, 0, x1.size)]
    return jnp.searchsorted(working(cast(x1, computed)), working(cast(x2, computed)), side=side)


def _isin(at: Site, x1: Native, x2: Native, invert: bool, computed: DType) -> Native:
    """JAX's default compares every pair."""
    return jnp.isin(working(cast(x1, computed)), working(cast(x2, computed)), invert=invert, method="binary_search")


LOWERINGS = {
    **{name: Lowering(partial(_accumulate, name)) for name in ("sum", "prod")},
    **{
        name: Lowering(partial(_by_name, name))
        for name in ("max", "min", "argmax", "argmin", "any", "all", "sort", "argsort")
    },
    "searchsorted": Lowering(_searchsorted, partial(staged, COMPARISON), lambda given: given["sorter"] is not None),
    "isin": Lowering(_isin, partial(staged, COMPARISON)),
}
