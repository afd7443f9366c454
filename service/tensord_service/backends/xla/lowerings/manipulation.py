"""Ops that make a tensor, or give the same elements in another arrangement."""

from typing import Any

from jax import lax
from jax import numpy as jnp

from tensord.spec.ops.definition import Arguments
from tensord.spec.tensor import TensorType
from tensord_service.backends.xla.lowerings.casts import cast
from tensord_service.backends.xla.lowerings.table import Lowering, Native, Site, from_array_api, scalars
from tensord_service.kernels.array_api.creation import progression


def _stage_arange(result: TensorType, given: dict[str, Any]) -> Arguments:
    start, step, dtype = progression(result, given["start"], given["stop"], given["step"])
    return {"start": dtype.type(start), "step": dtype.type(step)}


def _arange(at: Site, start: Native, step: Native) -> Native:
    """The `where` changes nothing but keeps the product from fusing with the sum: 3.0 must not become 2.99..."""
    distance = lax.iota(step.dtype, at.shape[0]) * step
    return jnp.where(distance == distance, distance, 0) + start


def _repeat(at: Site, x: Native, repeats: int, axis: int | None) -> Native:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.ndim)
    spread = (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    return jnp.broadcast_to(jnp.expand_dims(x, axis + 1), spread).reshape(at.shape)


def _diagonal(at: Site, x: Native, offset: int) -> Native:
    """Every `columns + 1`th element. JAX's own sums a masked matrix, which loses the sign of a zero."""
    rows, columns = x.shape[-2:]
    first = offset if offset >= 0 else -offset * columns
    last = first + (at.shape[-1] - 1) * (columns + 1)
    return lax.slice_in_dim(x.reshape(*x.shape[:-2], rows * columns), first, last + 1, columns + 1, x.ndim - 2)


def _full(at: Site, fill_value: Native, **settings: Any) -> Native:
    return jnp.broadcast_to(cast(fill_value, at.dtype), at.shape)


LOWERINGS = {
    "full": Lowering(_full, scalars("fill_value")),
    "arange": Lowering(_arange, _stage_arange),
    **{name: from_array_api(name) for name in ("reshape", "permute_dims", "broadcast_to", "concat")},
    "repeat": Lowering(_repeat),
    "linalg.diagonal": Lowering(_diagonal),
}
