"""The casts of the `autocast` mode. It is the only mode that changes a result's dtype, so the client needs them too."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.tensor import Tensor, TensorType

Precision: TypeAlias = Literal["float16", "bfloat16", "float32"]
DEFAULT_PRECISION: Precision = "bfloat16"

_FLOAT32_TAGS = frozenset({Tag.REDUCTION, Tag.SCAN, Tag.WINDOW, Tag.RECURRENCE, Tag.AUTOCAST_FLOAT32})


def cast_arguments(op: Op, arguments: Arguments, low: DType, cast: Callable[[Tensor, DType], Tensor]) -> Arguments:
    """Return the arguments with `cast` applied to each tensor that the op should see in `low` or in float32."""
    if Tag.AUTOCAST_LOW in op.tags:
        return op.replace(
            arguments, lambda x: cast(x, low) if x.dtype in dtypes.FLOATS and x.dtype.itemsize > low.itemsize else x
        )
    if op.tags & _FLOAT32_TAGS:
        return op.replace(arguments, lambda x: cast(x, dtypes.float32) if x.dtype in dtypes.HALVES else x)
    return arguments


def cast_types(op: Op, arguments: Arguments, low: DType) -> Arguments:
    """Return the arguments with each cast tensor replaced by its new type, for shape and dtype inference."""
    return cast_arguments(op, arguments, low, lambda x, dtype: TensorType(x.shape, dtype))
