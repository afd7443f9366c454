"""Reverse-mode gradients: one kernel that records at the autograd keys, and the ops that start and read the tape."""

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
    recording = Kernel("autograd.record", partial(tape.record, dispatcher))
    dispatcher.register_fallback(DispatchKey.Autograd, recording)
    for name in RULES:
        for key in AUTOGRAD_KEYS if OPS[name].is_composite else ():  # only a direct kernel comes before a composite
            dispatcher.register(OPS[name], key, recording)

    dispatcher.register_default(OPS["track"], Kernel("autograd.track", _track))
    for name, run in (("grad", backward.grad), ("stop_gradient", _stop_gradient)):
        dispatcher.register_default(OPS[name], Kernel(f"autograd.{name}", run))
        dispatcher.register(OPS[name], DispatchKey.Autograd, FALLTHROUGH)


def _track(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return (tape.leaf(arguments["x"]),)


def _stop_gradient(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return (arguments["x"].detached(),)
