"""Masked tensors: a tensor subclass for data with missing values."""

from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.ops import OPS, creation, masks, views
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import FALLTHROUGH, Kernel
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes.masked.rules import RULES
from tensord_service.modes.masked.tensor import Masked

Masked.rules = RULES


def register(dispatcher: Dispatcher) -> None:
    """Register the mask ops' kernels for plain tensors. They call other ops, so autograd records those instead."""
    for name in ("with_mask", "mask_of", "filled"):
        dispatcher.register_default(OPS[name], Kernel("masks", _run_on_plain_tensor))
        dispatcher.register(OPS[name], DispatchKey.Autograd, FALLTHROUGH)


def _run_on_plain_tensor(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    x = arguments["x"]
    if op.function is masks.mask_of:
        return (views.broadcast_to(creation.zeros((), dtype=dtypes.bool_, device=x.device), x.shape),)  # type: ignore[return-value]
    return RULES[op.name](op, arguments)
