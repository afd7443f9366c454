"""Masked tensors: data with gaps, as a tensor subclass."""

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
    """What the ops on masks do to a plain tensor. They are made of other ops, which the tape records."""
    for name in ("with_mask", "mask_of", "filled"):
        dispatcher.register_default(OPS[name], Kernel("masks", _on_plain))
        dispatcher.register(OPS[name], DispatchKey.Autograd, FALLTHROUGH)


def _on_plain(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    x = arguments["x"]
    if op.function is masks.mask_of:
        return (views.broadcast_to(creation.zeros((), dtype=dtypes.bool_, device=x.device), x.shape),)  # type: ignore[return-value]
    return RULES[op.name](op, arguments)
