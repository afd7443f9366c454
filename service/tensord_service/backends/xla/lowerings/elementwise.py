"""Lowerings of the elementwise ops. Most ops call the `jax.numpy` function of the same name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import lax
from jax import numpy as jnp

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import Elementwise, pow
from tensord.spec.tensor import TensorType
from tensord_service.backends.xla.lowerings.base import JAX, Lowering, Result, as_parameter, from_array_api
from tensord_service.backends.xla.lowerings.casts import cast
from tensord_service.backends.xla.lowerings.functions import FOR_COMPLEX, FOR_FLOATS, FOR_INTEGERS
from tensord_service.kernels import array_api
from tensord_service.kernels.array_api.elementwise import check_integer_exponent
from tensord_service.kernels.namespace import Native
from tensord_service.kernels.promotion import is_rounded_first, working_dtype

_POW = OPS["pow"]


def stage_operands(op: Op, rule: Elementwise, result: TensorType, arguments: dict[str, Any]) -> Arguments:
    """Turn Python scalars into parameters of the op's working dtype, and add the promoted dtype as `computed`."""
    operands = ("x",) if "x" in arguments else ("x1", "x2")
    computed = rule.dtypes(*[arguments[operand] for operand in operands])[0]
    parameters = {operand: as_parameter(arguments[operand], working_dtype(op, computed)) for operand in operands}
    return {**arguments, **parameters, "computed": computed}


def default_lowering(op: Op, rule: Elementwise) -> Lowering:
    uses_array_api = op.name in array_api.FUNCTIONS and op.name not in FOR_FLOATS
    return Lowering(partial(_trace, op), partial(stage_operands, op, rule), may_read_values=uses_array_api)


def _trace(op: Op, result: Result, computed: DType, **arguments: Native) -> Native:
    dtype, operands = working_dtype(op, computed), [arguments[name] for name in op.tensor_parameters]
    operands = [cast(cast(x, computed) if is_rounded_first(x) else x, dtype) for x in operands]
    if op.function is pow and computed in dtypes.SIGNED:
        result.defer_check(check_integer_exponent, (operands[1] < 0).any())
    return _function_for(op, computed)(*jnp.broadcast_arrays(*operands))


def _function_for(op: Op, dtype: DType) -> Callable[..., Native]:
    """Choose XLA's replacement for the op if there is one, then its Array API kernel, and then JAX's own function."""
    if dtypes.is_inexact(dtype):
        replacements = FOR_COMPLEX if dtype in dtypes.COMPLEXES else FOR_FLOATS
    else:
        replacements = FOR_INTEGERS
    if op.name in replacements:
        return replacements[op.name]
    return partial(array_api.call_elementwise, JAX, op) if op.name in array_api.FUNCTIONS else getattr(jnp, op.name)


def _has_signed_power(arguments: Arguments) -> bool:
    return _POW.rule.dtypes(arguments["x1"], arguments["x2"])[0] in dtypes.SIGNED  # type: ignore[attr-defined]


def _make_complex(result: Result, real: Native, imag: Native) -> Native:
    return lax.complex(*jnp.broadcast_arrays(*[cast(x, dtypes.real_of(result.dtype)) for x in (real, imag)]))


LOWERINGS = {
    "pow": default_lowering(_POW, _POW.rule)._replace(can_fail=_has_signed_power),  # type: ignore[arg-type]
    "where": from_array_api("where", "x1", "x2"),
    "make_complex": Lowering(_make_complex),  # XLA has one instruction for it.
}
