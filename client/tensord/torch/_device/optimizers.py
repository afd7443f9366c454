"""Hooks around each step of an optimizer, which make the step atomic, and keep the requests of a loop alike."""

import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tensord._lazy.graph import next_number
from tensord.torch._device.streams import Stream
from tensord.torch._device.targets import DEVICE_TYPE
from tensord.torch._device.undo import Transaction

# For each optimizer, how often its streams had run at the end of its last step.
_request_counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_open_steps: weakref.WeakKeyDictionary[Optimizer, Transaction] = weakref.WeakKeyDictionary()


def register() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _streams_of(optimizer: Optimizer) -> set[Stream]:
    if torch.compiler.is_compiling():
        return set()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    by_device = {parameter.device: parameter for parameter in parameters}
    return {x.untyped_storage().target.stream for device, x in by_device.items() if device.type == DEVICE_TYPE}


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """Remember the state that is on the client, such as a count of steps, in case the step has to be undone."""
    if not _streams_of(optimizer):
        return
    saved = [
        (parameter, {name: x.clone() if isinstance(x, torch.Tensor) and x.is_cpu else x for name, x in state.items()})
        for parameter, state in optimizer.state.items()
        if type(state) is dict
    ]
    start = next_number()
    _open_steps[optimizer] = Transaction(start, start, functools.partial(_restore, optimizer.state, saved))


def _restore(states: dict[Any, Any], saved: list[tuple[Any, dict[str, Any]]]) -> None:
    for parameter in [parameter for parameter, state in states.items() if type(state) is dict]:
        del states[parameter]
    states.update(saved)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """Run the pending ops, unless a read has run them since the optimizer's last step, and so probably will again."""
    if not (streams := _streams_of(optimizer)):
        return
    if (step := _open_steps.pop(optimizer, None)) is None:  # It called the step of its base class, which has ended it.
        return
    for stream in streams:
        stream.undo_log.transactions.append(step._replace(end=next_number()))

    request_count = sum([stream.request_count for stream in streams])
    is_unread = _request_counts.get(optimizer) == request_count
    _request_counts[optimizer] = request_count + is_unread * len(streams)
    for stream in streams:
        if is_unread:
            stream.run()
        stream.raise_held_error()
