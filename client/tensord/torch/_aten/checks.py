"""Checks of values, which run on the service. Each returns a tensor that the op's result must be computed from.

`checked(x, valid, message, code, values)` is the general form.
"""

import tensord as td
from tensord.spec.ops.checks import check, checked
from tensord.spec.sizes import Size
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output, lowers

__all__ = ["checked", "in_range", "non_negative"]


def non_negative(index: Tensor) -> Tensor:
    """Return `index` through a step that fails for a number below 0, which our ops would count from the end."""
    if not index.size:
        return index
    lowest = td.min(index)
    return check(
        index, lowest >= 0, "index {} is out of range; this op takes no negative index", "out_of_range", lowest
    )


def in_range(index: Tensor, size: Size) -> Tensor:
    """Return `index` through a step that fails unless it lies in `range(size)`."""
    message = "index {} is out of range" + (f" for size {size}" if isinstance(size, int) else "")
    return checked(index, (index >= 0) & (index < size), message, "out_of_range", index)


@lowers("_assert_async _assert_async.msg")
def _assert(out: Output, condition: Tensor, assert_msg: str = "an assertion failed") -> None:
    holds = condition.reshape(()) != 0
    out.context.keep(checked(holds, holds, assert_msg))
