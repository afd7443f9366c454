"""An op that raises an error on the service if a condition on a tensor's values does not hold."""

from typing import Literal, NoReturn, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import DTypeError, InvalidArgumentError, LinAlgError, OutOfRangeError, TooLargeError
from tensord.spec.ops import elementwise, gradients, joining, reductions
from tensord.spec.ops.definition import VECTOR, Tag, primitive
from tensord.spec.tensor import Tensor, TensorType

MAX_MESSAGE_LENGTH = 500

ErrorCode: TypeAlias = Literal["invalid_argument", "out_of_range", "linalg_failed"]
_ERRORS = {error.code: error for error in (InvalidArgumentError, OutOfRangeError, LinAlgError)}


def _check(x: Tensor, condition: Tensor, message: str, code: str, value: Tensor | None) -> tuple[TensorType]:
    for name, operand in (("condition", condition), ("value", value)):
        if operand is not None and operand.ndim:
            raise InvalidArgumentError(f"{name} has shape {operand.shape}, but must have no dims")
    if condition.dtype != dtypes.bool_:
        raise DTypeError(f"condition is {NAMES[condition.dtype]}, but must be bool")
    if value is not None:
        elementwise.ordered(value.dtype)
    if len(message) > MAX_MESSAGE_LENGTH:
        raise TooLargeError(f"message has {len(message)} characters; use at most {MAX_MESSAGE_LENGTH}")
    return (TensorType(x.shape, x.dtype),)


@primitive(_check, Tag.INTERNAL, x=VECTOR, condition=True, message="x is not valid")
def check(
    x: Tensor, condition: Tensor, /, message: str, code: ErrorCode = "invalid_argument", value: Tensor | None = None
) -> Tensor:
    """Return `x` without copying it, or raise the error with this `code` and `message` if `condition` is false.

    `condition` and `value` have no dims. The number in `value` replaces the first `{}` in the message.
    """


def fail(message: str, code: str, value: float | None) -> NoReturn:
    """Raise the error of a failed check. The message is a caller's text, so it is never used as a format string."""
    raise _ERRORS[code](message if value is None else message.replace("{}", str(value), 1))


def checked(
    x: Tensor, valid: Tensor, message: str, code: ErrorCode = "invalid_argument", values: Tensor | None = None
) -> Tensor:
    """Return `x` through a step that fails unless all of the bool tensor `valid` is true.

    `values` has the shape of `valid`. Its element at the first invalid position replaces `{}` in the message.
    """
    if values is not None:
        values = gradients.stop_gradient(values)
    if valid.ndim:
        if values is not None:
            values = _first_invalid(valid.reshape(-1), values.reshape(-1))
        valid = reductions.all(valid)
    return check(x, valid, message[:MAX_MESSAGE_LENGTH], code, values)


def _first_invalid(valid: Tensor, values: Tensor) -> Tensor:
    """Each vector gets one more element, because `argmin` refuses an empty one and a size may be symbolic."""
    valid, values = (joining.pad(x, [(0, 1)]) for x in (valid, values))
    return values[reductions.argmin(valid)[None]].reshape(())
