"""The elementwise family. Most are `jax.numpy`'s function of the same name."""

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
from tensord_service.backends.xla.lowerings.casts import cast
from tensord_service.backends.xla.lowerings.functions import ON_COMPLEX, ON_REAL, ON_WHOLE
from tensord_service.backends.xla.lowerings.table import Lowering, Native, Site, from_array_api, rounded
from tensord_service.kernels.array_api.elementwise import require_whole_power
from tensord_service.kernels.promotion import is_rounded_first, working_dtype

_WHOLE = (dtypes.bool_, *dtypes.INTEGERS)


def staged(op: Op, rule: Elementwise, result: TensorType, given: dict[str, Any]) -> Arguments:
    """Python scalars become parameters of the dtype in which the op's function runs."""
    operands = ("x",) if "x" in given else ("x1", "x2")
    computed = rule.dtypes(*[given[operand] for operand in operands])[0]
    parameters = {operand: rounded(given[operand], working_dtype(op, computed)) for operand in operands}
    return {**given, **parameters, "computed": computed}


def _trace(op: Op, at: Site, computed: DType, **given: Native) -> Native:
    dtype, operands = working_dtype(op, computed), [given[operand] for operand in op.tensor_parameters]
    operands = [cast(cast(x, computed) if is_rounded_first(x) else x, dtype) for x in operands]
    if op.function is pow and computed in dtypes.SIGNED:
        at.check(require_whole_power, (operands[1] < 0).any())
    corrections = ON_WHOLE if computed in _WHOLE else ON_COMPLEX if computed in dtypes.COMPLEXES else ON_REAL
    return (corrections.get(op.name) or getattr(jnp, op.name))(*jnp.broadcast_arrays(*operands))


def _has_signed_power(arguments: Arguments) -> bool:
    return OPS["pow"].rule.dtypes(arguments["x1"], arguments["x2"])[0] in dtypes.SIGNED  # type: ignore[attr-defined]


def _make_complex(at: Site, real: Native, imag: Native) -> Native:
    return lax.complex(*jnp.broadcast_arrays(*[cast(x, dtypes.real_of(at.dtype)) for x in (real, imag)]))


LOWERINGS = {
    **{
        name: Lowering(partial(_trace, op), partial(staged, op, op.rule))
        for name, op in OPS.items()
        if isinstance(op.rule, Elementwise)
    },
    "where": from_array_api("where", "x1", "x2"),
    **{name: from_array_api(name) for name in ("astype", "real", "imag")},
    "make_complex": Lowering(_make_complex),
}
LOWERINGS["pow"] = LOWERINGS["pow"]._replace(can_fail=_has_signed_power)
