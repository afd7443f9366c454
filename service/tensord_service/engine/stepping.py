"""The way through a checked program's steps. Each tensor is let go at its last use."""

import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from tensord.spec.binding import bind
from tensord.spec.errors import OutOfMemoryError, ServiceError, TensordError, name_subject
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.program import Step
from tensord.spec.sizes import alike
from tensord_service.dispatch import budget, notes, state
from tensord_service.dispatch.allocations import SPARE_FROM, Allocation
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import chaining
from tensord_service.engine.checking import Checker

_log = logging.getLogger("tensord")


def run_steps(
    steps: Sequence[Step],
    checker: Checker,
    values: dict[str, Tensor],
    wanted: Collection[str],
    device: str,
    states: Sequence[state.Snapshot],
    call: Callable[[Op, Arguments], Sequence[Tensor]] = bind,
) -> None:
    """Afterwards `values` has only what is `wanted`. A tensor from nothing goes to `device`, unless it has its own.

    `states` has each step's dispatch state, or is empty if all are clean.
    """
    dying: defaultdict[int, list[str]] = defaultdict(list)
    for name, position in checker.last_use.items():
        if name not in wanted:
            dying[position].append(name)
    for name in dying[-1]:
        del values[name]
    may_spare, check = True, budget.caller.get().check
    may_chain = call is bind and not states and not checker.is_waiting
    link = None  # the last step's result, if a chain may go on in its memory

    for position, step in enumerate(steps):
        op, last_uses, out = step.op, dying.get(position, ()), checker.outs[position]
        check()
        if link is not None and link in last_uses and chaining.overwrite(values[link], op, step.args, values):
            values[out[0]] = values[link]
            for name in last_uses:
                del values[name]
            link = out[0]
            continue
        notes.step.set(position)
        if states:
            state.restore(states[position])
            may_spare = not state.modes_are_on()  # a mode may look at an operand after the op
        spared = []
        if may_spare and not op.is_composite:
            for name in last_uses:
                if name in values and (math.prod(values[name].shape) >= SPARE_FROM) is not False:
                    spared.append(_spare(values, name))
        arguments = op.replace(step.args, values.__getitem__, str)
        if "device" in arguments and arguments["device"] is None and not op.operands(arguments):
            arguments["device"] = device
        elif op.name == "grad" and arguments["create_graph"] is None:
            arguments["create_graph"] = position < checker.last_grad
        try:
            values.update(zip(out, call(op, arguments), strict=True))
        except TensordError as error:
            raise blamed(error if error.step is not None else error.having(step=position), steps) from None
        except MemoryError:
            detail = f"{op.name}: the service has no memory for this now; try again, or ask for less"
            raise OutOfMemoryError(detail).having(step=position) from None
        except Exception:  # with its step, a client can leave this one out and go on
            _log.exception("The op %s failed", op.name)
            raise ServiceError(f"{op.name}: the service failed; its log has the cause").having(step=position) from None
        while spared:  # an op may have given its operand back as its result
            spared.pop().is_spare = False
        link = out[0] if may_chain and len(out) == 1 and chaining.can_start(op, arguments, values[out[0]]) else None
        del arguments
        for name in out if checker.is_waiting else ():
            checker.learn(name, values[name])
        for name in last_uses:
            del values[name]


def blamed(error: TensordError, steps: Sequence[Step]) -> TensordError:
    """Name the op of the error's step. On a lazy device that may be an earlier step than the one that runs."""
    return error if error.step is None else name_subject(error, steps[error.step].op.name)


def _spare(values: dict[str, Tensor], name: str) -> Tensor:
    """Mark a tensor as spare if nothing else holds its memory: let go of it, and see whether that is freed."""
    tensor = values[name]
    allocation = tensor.allocation
    if allocation is None or allocation.is_borrowed or type(tensor) is not Tensor:
        return tensor
    if not alike(tensor.nbytes, allocation.size) or tensor.meta.is_non_overlapping_and_dense is not True:
        return tensor
    parts = tensor.data, tensor.dtype, tensor.meta, tensor.device, tensor.keys
    usage, size, account = allocation.usage, allocation.size, allocation.account
    old_tensor, old_allocation = weakref.ref(tensor), weakref.ref(allocation)
    del values[name], tensor, allocation
    survivor, shared = old_tensor(), old_allocation()
    if survivor is None:
        survivor = Tensor(*parts, own := shared or Allocation(usage, size))
        if shared is None and account is not None:
            own.charge(account)
        survivor.is_spare = shared is None and _is_writable(survivor)
    values[name] = survivor
    return survivor


def _is_writable(tensor: Tensor) -> bool:
    """NumPy marks a broadcast or a diagonal as read-only, even one that repeats nothing."""
    return not hasattr(tensor.data, "flags") or bool(tensor.data.flags.writeable)
