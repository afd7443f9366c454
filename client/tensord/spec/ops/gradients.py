"""Ops for reverse-mode differentiation. `grad` and `track` are program steps, which `td.grad` records for you."""

from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops.definition import VECTOR, Tag, primitive
from tensord.spec.promotion import check_cast
from tensord.spec.sizes import are_equal, require
from tensord.spec.tensor import Tensor, TensorType

__all__ = ["stop_gradient"]


def require_real(name: str, x: Tensor) -> None:
    if x.dtype not in dtypes.FLOATS:
        raise DTypeError(f"{name} is {NAMES[x.dtype]}, and a gradient needs a real floating dtype")


def _grad(y: Tensor, wrt: Sequence[Tensor], cotangent: Tensor | None, create_graph: bool | None) -> list[TensorType]:
    require_real("y", y)
    if cotangent is None:
        require(y.size == 1, lambda: f"y has shape {y.shape}, but must be one number; sum it first")
    else:
        check_cast("cotangent", cotangent.dtype, y.dtype)
        require(
            are_equal(cotangent.shape, y.shape), lambda: f"cotangent has shape {cotangent.shape}, but y has {y.shape}"
        )
    if not wrt:
        raise InvalidArgumentError("wrt is empty; name at least one tensor")
    for position, x in enumerate(wrt):
        require_real(f"wrt[{position}]", x)
    return [TensorType(x.shape, x.dtype) for x in wrt]


@primitive(_grad, Tag.AUTOGRAD, Tag.BACKEND_INDEPENDENT, y=1.0, wrt=[{"data": VECTOR, "requires_grad": True}])
def grad(
    y: Tensor, wrt: Sequence[Tensor], *, cotangent: Tensor | None = None, create_graph: bool | None = None
) -> tuple[Tensor, ...]:
    """Return the gradient of the scalar `y`, or of `sum(y * cotangent)`, with respect to each tensor in `wrt`.

    With `create_graph`, the results can be differentiated again. It defaults to true if a later step is also a `grad`.
    """


def _track(x: Tensor) -> tuple[TensorType]:
    require_real("x", x)
    return (TensorType(x.shape, x.dtype),)


@primitive(_track, Tag.AUTOGRAD, Tag.BACKEND_INDEPENDENT, x=VECTOR)
def track(x: Tensor, /) -> Tensor:
    """Return `x` as a tensor that requires a gradient, like `requires_grad_()` in PyTorch."""


@primitive(lambda x: (TensorType(x.shape, x.dtype),), Tag.AUTOGRAD, Tag.BACKEND_INDEPENDENT, x=VECTOR)
def stop_gradient(x: Tensor, /) -> Tensor:
    """Return `x` as a constant through which no gradient flows, like `detach()` in PyTorch."""
