"""Ops that create, inspect and fill masked tensors. A mask is true where an element is missing."""

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import DTypeError
from tensord.spec.ops import elementwise
from tensord.spec.ops.definition import VECTOR, Tag, composite, primitive
from tensord.spec.promotion import check_cast, check_scalar
from tensord.spec.sizes import Shape, require_broadcasts_to
from tensord.spec.tensor import Operand, Tensor, TensorType

__all__ = ["filled", "mask_nans", "mask_of", "with_mask"]

_MASKED_VECTOR = {"data": VECTOR, "mask": [False, True, False, False]}


def require_flags(name: str, flags: Tensor | None, shape: Shape) -> None:
    """Check an optional bool argument that must broadcast to `shape`."""
    if flags is not None:
        if flags.dtype != dtypes.bool_:
            raise DTypeError(f"{name} is {NAMES[flags.dtype]}, but must be bool")
        require_broadcasts_to(name, flags.shape, shape)


def _with_mask(x: Tensor, mask: Tensor) -> tuple[TensorType]:
    require_flags("mask", mask, x.shape)
    return (TensorType(x.shape, x.dtype),)


@primitive(_with_mask, Tag.BACKEND_INDEPENDENT, Tag.KEEPS_POSITIONS, x=VECTOR, mask=_MASKED_VECTOR["mask"])
def with_mask(x: Tensor, mask: Tensor, /) -> Tensor:
    """Return `x` as a masked tensor whose elements are missing where `mask` is true or they were already missing."""


@composite(Tag.KEEPS_POSITIONS, x=[1.0, "NaN", 2.0])
def mask_nans(x: Tensor, /) -> Tensor:
    """Return `x` as a masked tensor in which each NaN is a missing value."""
    return with_mask(x, elementwise.isnan(x))


@primitive(
    lambda x: (TensorType(x.shape, dtypes.bool_),), Tag.BACKEND_INDEPENDENT, Tag.KEEPS_POSITIONS, x=_MASKED_VECTOR
)
def mask_of(x: Tensor, /) -> Tensor:
    """Return a bool tensor that is true where an element is missing. For a tensor with no mask, it is all false."""


def _filled(x: Tensor, fill_value: Operand) -> tuple[TensorType]:
    if isinstance(fill_value, Tensor):
        check_cast("fill_value", fill_value.dtype, x.dtype)
        require_broadcasts_to("fill_value", fill_value.shape, x.shape)
    else:
        check_scalar("fill_value", fill_value, x.dtype)
    is_floating = isinstance(fill_value, Tensor) and dtypes.is_inexact(fill_value.dtype)
    if x.dtype in dtypes.INTEGERS and (is_floating or (isinstance(fill_value, float) and not fill_value.is_integer())):
        raise DTypeError(f"x is {NAMES[x.dtype]}, which would truncate fill_value; cast one of them with astype")
    return (TensorType(x.shape, x.dtype),)


@primitive(_filled, Tag.BACKEND_INDEPENDENT, Tag.KEEPS_POSITIONS, x=_MASKED_VECTOR, fill_value=0)
def filled(x: Tensor, fill_value: Operand, /) -> Tensor:
    """Return `x` with each missing element replaced by `fill_value`, cast to the dtype of `x`.

    The result has no mask unless `fill_value` has one. An integer tensor cannot be filled with a fraction or with a
    floating tensor.
    """
