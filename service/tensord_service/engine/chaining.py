"""The short way through a chain of small elementwise steps on the CPU: each writes over the result of the last.

The way through the dispatcher costs such a step more than its work, and ends at the same ufunc. So this is only for
steps that no mode, subclass or tape would see. It allocates nothing, and cannot fail.
"""

from collections.abc import Mapping

from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import Elementwise
from tensord_service.backends.cpu.arrays import KEYS
from tensord_service.backends.defaults.elementwise import plain_ufunc
from tensord_service.dispatch.allocations import SPARE_FROM
from tensord_service.dispatch.tensor import Tensor


def can_start(op: Op, arguments: Arguments, result: Tensor) -> bool:
    """Whether a step has given a small result that nothing else holds."""
    if type(op.rule) is not Elementwise or not _is_plain(result) or result.data.size >= SPARE_FROM:
        return False
    return all(_is_plain(x) and x.data is not result.data for x in op.operands(arguments))


def overwrite(own: Tensor, op: Op, args: Arguments, values: Mapping[str, Tensor]) -> bool:
    """Run a step that is the last to read `own`, if its result would have the same dtype, shape and order in memory."""
    if type(op.rule) is not Elementwise:
        return False
    data, dtype = own.data, own.dtype
    if "x" in args:
        if (ufunc := plain_ufunc(op, dtype, None)) is not None:
            ufunc(data, out=data)
        return ufunc is not None
    other = args["x1"]
    if is_first := type(other) is str and values[other] is own:
        other = args["x2"]
    kind: type = type(other)
    if kind is str:
        x = values[other]
        is_alike = _is_plain(x) and x.dtype == dtype and x.shape == own.shape and x.data.strides == data.strides
        ufunc, other = plain_ufunc(op, dtype, None) if is_alike else None, x.data
    elif (ufunc := plain_ufunc(op, dtype, kind)) is not None:
        other = dtype.type(other)
    if ufunc is None:
        return False
    if is_first:
        ufunc(data, other, out=data)
    else:
        ufunc(other, data, out=data)
    return True


def _is_plain(x: Tensor) -> bool:
    return x.keys is KEYS and type(x) is Tensor
