"""The dtypes in which every backend computes an elementwise op, and the casts that the trace reports for it.

Three dtypes are involved. The operands promote to the `computed` dtype. The function runs in the `working` dtype, which
is float32 for half precision and otherwise the same. The result is then cast to the op's result dtype.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import nextafter
from tensord.spec.promotion import SCALAR_DTYPES
from tensord_service.dispatch import tracing
from tensord_service.kernels.scan_lines import cast_entries

_INTEGRAL = (dtypes.bool_, *dtypes.INTEGERS)
# For each op, the dtypes on which it returns its operand unchanged.
_IDENTITIES = {
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), _INTEGRAL),
    "abs": (dtypes.bool_, *dtypes.UNSIGNED),
    "conj": (*_INTEGRAL, *dtypes.FLOATS),
    "positive": tuple(NAMES),
}


def is_identity(op: Op, dtype: DType) -> bool:
    return dtype in _IDENTITIES.get(op.name, ())


def signature(op: Op, arguments: Arguments) -> tuple[tuple[DType | None, ...], DType, DType]:
    """Return the operands' dtypes (None for a Python scalar), the dtype they promote to, and the result's dtype."""
    operands = [arguments[name] for name in op.tensor_parameters]
    computed, dtype = op.rule.dtypes(*operands)  # type: ignore[attr-defined]
    return tuple([None if type(operand) in SCALAR_DTYPES else operand.dtype for operand in operands]), computed, dtype


def elementwise_casts(op: Op, arguments: Arguments) -> list[dict[str, str]]:
    """Describe the casts that an elementwise op makes, for the trace."""
    operand_dtypes, computed, dtype = signature(op, arguments)
    return describe_casts(op, operand_dtypes, working_dtype(op, computed), dtype)


def working_dtype(op: Op, computed: DType) -> DType:
    """Return the dtype in which an op's function runs, and to which its Python scalars are rounded."""
    return computed if op.function is nextafter else dtypes.compute_dtype(computed)


def is_rounded_first(operand: Any) -> bool:
    """Whether an operand is rounded to the promoted half-precision dtype before it is widened to float32.

    As in PyTorch, a scalar or a 0-d tensor is not, so that a half-precision sum can be divided by a large count.
    """
    return bool(getattr(operand, "shape", ()))


def describe_casts(
    op: Op, operand_dtypes: tuple[DType | None, ...], working: DType, dtype: DType
) -> list[dict[str, str]]:
    steps = [
        (name, operand_dtype, working)
        for name, operand_dtype in zip(op.tensor_parameters, operand_dtypes, strict=True)
        if operand_dtype is not None
    ]
    return cast_entries([*steps, ("out", working, dtype)] if dtype in dtypes.HALVES else steps)


def promote_operands(
    op: Op, operands: Sequence[Any], types: Sequence[Any], cast: Callable[[Any, DType], Any]
) -> list[Any]:
    """Cast the operands to the op's working dtype. `types` has the type of each tensor, or the scalar itself."""
    computed, dtype = op.rule.dtypes(*types)  # type: ignore[attr-defined]
    working = working_dtype(op, computed)
    if tracing.is_active():
        operand_dtypes = tuple([None if type(x) in SCALAR_DTYPES else x.dtype for x in types])
        tracing.annotate(op, casts=describe_casts(op, operand_dtypes, working, dtype))
    return [cast(cast(x, computed) if is_rounded_first(x) else x, working) for x in operands]
