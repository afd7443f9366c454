"""Reverse-mode autograd. One kernel records ops on a tape, and the `grad` op runs the backward pass over it."""

from collections.abc import Sequence
from functools import partial

from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.autograd import backward, tape
from tensord_service.autograd.rules import RULES
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import AUTOGRAD_KEYS, DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import FALLTHROUGH, Kernel
from tensord_service.dispatch.tensor import Tensor


def register(dispatcher: Dispatcher) -> None:
    """Register the kernel that records ops, and the kernels of `track`, `grad` and `stop_gradient`."""
    recording = Kernel("autograd.record", partial(tape.record, dispatcher))
    dispatcher.register_fallback(DispatchKey.Autograd, recording)
    for name in RULES:
        if OPS[name].is_composite:  # it would be decomposed, and its rule unused, unless it had a direct kernel
            for key in AUTOGRAD_KEYS:
                dispatcher.register(OPS[name], key, recording)

    dispatcher.register_default(OPS["track"], Kernel("autograd.track", _track))
    for name, run in (("grad", backward.grad), ("stop_gradient", _stop_gradient)):
        dispatcher.register_default(OPS[name], Kernel(f"autograd.{name}", run))
        dispatcher.register(OPS[name], DispatchKey.Autograd, FALLTHROUGH)


def _track(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return (tape.leaf(arguments["x"]),)


def _stop_gradient(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return (arguments["x"].detached(),)
