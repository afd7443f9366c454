"""The dtypes in which every backend computes an elementwise op, and the casts that the trace reports for it."""

from collections.abc import Callable, Sequence
from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import nextafter
from tensord.spec.promotion import SCALAR_DTYPES
from tensord_service.dispatch import tracing
from tensord_service.kernels.scan_lines import cast_entries

_WHOLE = (dtypes.bool_, *dtypes.INTEGERS)
# The dtypes that an op leaves as they are.
_IDENTITIES = {
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), _WHOLE),
    "abs": (dtypes.bool_, *dtypes.UNSIGNED),
    "conj": (*_WHOLE, *dtypes.FLOATS),
    "positive": tuple(NAMES),
}


def is_identity(op: Op, dtype: DType) -> bool:
    return dtype in _IDENTITIES.get(op.name, ())


def signature(op: Op, arguments: Arguments) -> tuple[tuple[DType | None, ...], DType, DType]:
    """The operands' dtypes, with None for a scalar; the dtype in which they meet; and the result's."""
    operands = [arguments[name] for name in op.tensor_parameters]
    computed, dtype = op.rule.dtypes(*operands)  # type: ignore[attr-defined]
    return tuple([None if type(operand) in SCALAR_DTYPES else operand.dtype for operand in operands]), computed, dtype


def elementwise_casts(op: Op, arguments: Arguments) -> list[dict[str, str]]:
    """The casts that the op's kernel would note."""
    given, computed, dtype = signature(op, arguments)
    return cast_notes(op, given, working_dtype(op, computed), dtype)


def working_dtype(op: Op, computed: DType) -> DType:
    """The dtype in which an op's function runs, and to which its Python scalars are rounded."""
    return computed if op.function is nextafter else dtypes.compute_dtype(computed)


def is_rounded_first(operand: Any) -> bool:
    """Whether an operand beside half precision is rounded to it, as the promotion says, before it is widened.

    As in PyTorch, a scalar or a 0-d tensor is not, so that a half-precision sum can be divided by a large count.
    """
    return bool(getattr(operand, "shape", ()))


def cast_notes(op: Op, given: tuple[DType | None, ...], working: DType, dtype: DType) -> list[dict[str, str]]:
    steps = [(name, own, working) for name, own in zip(op.tensor_parameters, given, strict=True) if own is not None]
    return cast_entries([*steps, ("out", working, dtype)] if dtype in dtypes.HALVES else steps)


def promoted(op: Op, operands: Sequence[Any], types: Sequence[Any], cast: Callable[[Any, DType], Any]) -> list[Any]:
    """The operands in the dtype in which the op is computed. `types` has the type of each, or the scalar itself."""
    computed, dtype = op.rule.dtypes(*types)  # type: ignore[attr-defined]
    working = working_dtype(op, computed)
    if tracing.is_active():
        given = tuple([None if type(x) in SCALAR_DTYPES else x.dtype for x in types])
        tracing.annotate(op, casts=cast_notes(op, given, working, dtype))
    return [cast(cast(x, computed) if is_rounded_first(x) else x, working) for x in operands]
