"""The elementwise family. Most are `jax.numpy`'s function of the same name."""

from functools import partial
from typing import Any

from jax import lax
from jax import numpy as jnp

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Arguments
from tensord.spec.ops.elementwise import Elementwise, pow
from tensord.spec.tensor import TensorType
from tensord_service.backends.xla.lowerings.casts import cast
from tensord_service.backends.xla.lowerings.functions import ON_COMPLEX, ON_REAL, ON_WHOLE
from tensord_service.backends.xla.lowerings.table import Lowering, Native, Site, rounded, scalars
from tensord_service.kernels.overrides.elementwise import is_rounded_first, working_dtype

_WHOLE = (dtypes.bool_, *dtypes.INTEGERS)


def staged(name: str, rule: Elementwise, result: TensorType, given: dict[str, Any]) -> Arguments:
    """Python scalars become parameters of the dtype in which the op's function runs."""
    operands = ("x",) if "x" in given else ("x1", "x2")
    computed = rule.dtypes(*[given[operand] for operand in operands])[0]
    parameters = {operand: rounded(given[operand], working_dtype(name, computed)) for operand in operands}
    return {**given, **parameters, "computed": computed}


def _trace(name: str, at: Site, computed: DType, **given: Native) -> Native:
    dtype, operands = working_dtype(name, computed), [given[operand] for operand in OPS[name].tensors]
    operands = [cast(cast(x, computed) if is_rounded_first(x) else x, dtype) for x in operands]
    if OPS[name].function is pow and computed in dtypes.SIGNED:
        at.check(_require_whole_power, (operands[1] < 0).any())
    mended = ON_WHOLE if computed in _WHOLE else ON_COMPLEX if computed in dtypes.COMPLEXES else ON_REAL
    return (mended.get(name) or getattr(jnp, name))(*jnp.broadcast_arrays(*operands))


def _require_whole_power(is_negative: bool) -> None:
    if is_negative:
        raise InvalidArgumentError("an integer to a negative power is no integer; cast x1 to a floating dtype")


def _has_signed_power(arguments: Arguments) -> bool:
    return OPS["pow"].rule.dtypes(arguments["x1"], arguments["x2"])[0] in dtypes.SIGNED  # type: ignore[attr-defined]


def _where(at: Site, condition: Native, x1: Native, x2: Native) -> Native:
    return jnp.where(cast(condition, dtypes.bool_), cast(x1, at.dtype), cast(x2, at.dtype))


def _make_complex(at: Site, real: Native, imag: Native) -> Native:
    return lax.complex(*jnp.broadcast_arrays(*[cast(x, dtypes.real_of(at.dtype)) for x in (real, imag)]))


LOWERINGS = {
    **{
        name: Lowering(partial(_trace, name), partial(staged, name, op.rule))
        for name, op in OPS.items()
        if isinstance(op.rule, Elementwise)
    },
    "where": Lowering(_where, scalars("x1", "x2")),
    "astype": Lowering(lambda at, x, dtype, copy: x),
    "real": Lowering(lambda at, x: jnp.real(x)),
    "imag": Lowering(lambda at, x: jnp.imag(x)),
    "make_complex": Lowering(_make_complex),
}
LOWERINGS["pow"] = LOWERINGS["pow"]._replace(can_fail=_has_signed_power)
