"""Lowerings of the ops that create a tensor. Their numbers are parameters, so new values need no recompilation."""

from typing import Any

from jax import lax
from jax import numpy as jnp

from tensord.spec.ops.definition import Arguments
from tensord.spec.tensor import TensorType
from tensord_service.backends.xla.lowerings.base import Lowering, Result, from_array_api
from tensord_service.kernels.array_api.creation import arange_parameters
from tensord_service.kernels.namespace import Native


def _stage_arange(result: TensorType, arguments: dict[str, Any]) -> Arguments:
    start, step, dtype = arange_parameters(result, arguments["start"], arguments["stop"], arguments["step"])
    return {"start": dtype.type(start), "step": dtype.type(step)}


def _arange(result: Result, start: Native, step: Native) -> Native:
    distance = lax.iota(step.dtype, result.shape[0]) * step
    # The `where` only keeps XLA from fusing the product with the sum, which could turn 3.0 into 2.99...
    return jnp.where(distance == distance, distance, 0) + start


LOWERINGS = {
    "full": from_array_api("full", "fill_value"),
    "arange": Lowering(_arange, _stage_arange),
}
