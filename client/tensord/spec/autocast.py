"""What the `autocast` mode casts. It is the one mode that changes a result's dtype, so both ends must know."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.tensor import Tensor, TensorType

Precision: TypeAlias = Literal["float16", "bfloat16", "float32"]
DEFAULT_PRECISION: Precision = "bfloat16"

_WIDENED = frozenset({Tag.REDUCTION, Tag.SCAN, Tag.AUTOCAST_FLOAT32})


def cast_arguments(op: Op, arguments: Arguments, low: DType, cast: Callable[[Tensor, DType], Tensor]) -> Arguments:
    if Tag.AUTOCAST_LOW in op.tags:
        return op.replace(
            arguments, lambda x: cast(x, low) if x.dtype in dtypes.FLOATS and x.dtype.itemsize > low.itemsize else x
        )
    if op.tags & _WIDENED:
        return op.replace(arguments, lambda x: cast(x, dtypes.float32) if x.dtype in dtypes.HALVES else x)
    return arguments


def cast_types(op: Op, arguments: Arguments, low: DType) -> Arguments:
    """The arguments as the op's rule must see them."""
    return cast_arguments(op, arguments, low, lambda x, dtype: TensorType(x.shape, dtype))
