"""Count a program's memory and work, op by op and before each runs. A rehearsal on the Meta key is counted alike."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError, TooLargeError
from tensord.spec.ops.definition import MADE_OF_OTHER_OPS, Arguments, Op
from tensord.spec.ops.dependent import counted
from tensord.spec.tensor import DependsOnData, TensorType
from tensord.spec.wire.json_writing import counted_items, item_count
from tensord_service.backends.cluster.backend import NAME as CLUSTER
from tensord_service.backends.cpu import moments
from tensord_service.backends.cpu.backend import is_lesser_part
from tensord_service.backends.cuda import scratch
from tensord_service.dispatch.allocations import Allocation, Usage
from tensord_service.dispatch.keys import AUTOGRAD_KEYS, BACKEND_KEYS, DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import costs
from tensord_service.engine.context import RequestContext
from tensord_service.engine.costs import Cost
from tensord_service.engine.placing import parts
from tensord_service.scheduler.admission import Memory

_RECORDING, _RECORD_BYTES = {DispatchKey.XLA, DispatchKey.Meta, *AUTOGRAD_KEYS}, 1536
_REPORT_SECONDS = 0.005
_NEGLIGIBLE = 256  # bytes, beside the objects for a result's name or record, which do count
_CARD_SPEED = 100  # in cores
TEXT_BYTES, _TEXT_SECONDS = 26, 2e-8  # of the longest number, with its comma; and to write one byte


class Unknowable(BaseException):
    """A rehearsal has come to a shape that depends on data."""


class Bookkeeper:
    """Counts the ops that leave a record: on a tape, in a lazy graph, or in a rehearsal. A step may have many."""

    def __init__(self, context: RequestContext) -> None:
        self._context, self._records = context, 0

    def run(self, kernel: Callable[..., Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
        self._note(keys.highest())
        results: Sequence[Tensor] = kernel(op, keys, arguments)
        return results

    def expect(self, device: str, size: int) -> None: ...
    def count(self, device: str, allocation: Allocation | None) -> None: ...
    def begin(self, inputs: Sequence[Tensor]) -> None: ...
    def end(self, fetched: Sequence[Tensor], kept: Sequence[Tensor], stored: Sequence[Tensor]) -> None: ...

    def _note(self, key: DispatchKey) -> None:
        if key in _RECORDING:
            self._records += 1
            if not self._records % 256:
                self._context.keep_books(self._records * _RECORD_BYTES)


class Meter(Bookkeeper):
    """`demand` is told of the bytes that the program is about to have in a memory, and of the seconds that it adds.

    It gives what is then reserved there.
    """

    def __init__(self, context: RequestContext, demand: Callable[[Memory, int, float], int], is_text: bool) -> None:
        super().__init__(context)
        self._home, self._demand, self._is_text = context.engine.home, demand, is_text
        self._max_work, self._body_size = context.engine.settings.max_step_work, context.body_size
        self._live, self._paid = defaultdict[Memory, Usage](Usage), Usage()
        self._on_host, self._room, self._unreported = self._live[context.engine.host], 0, 0.0
        self.seconds = 0.0
        self.reply_bytes = 0  # beside the tensors in `fetched`
        self.fetched: set[Allocation] = set()

    def run(self, kernel: Callable[..., Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
        self._note(key := keys.highest())
        is_decomposed = op.is_composite and not (key is DispatchKey.CPU and op.name in moments.NAMES)
        does_work = not (is_decomposed or op.family in MADE_OF_OTHER_OPS or key > BACKEND_KEYS[-1])
        if does_work and not (key is DispatchKey.CPU and self._is_covered(op, arguments)):
            self._before(op, key, arguments)
        results: Sequence[Tensor] = kernel(op, keys, arguments)
        for x in results:
            if (own := x.allocation) is not None and own.size > _NEGLIGIBLE and own.account is None:
                own.charge(self._on_host if x.device == "cpu" else self._live[self._home(x.device)])
        return results

    def expect(self, device: str, size: int, seconds: float = 0) -> None:
        live = self._live[home := self._home(device)]
        self.seconds += seconds + self._unreported
        reserved, self._unreported = self._demand(home, live.live + size, seconds + self._unreported), 0
        if live is self._on_host:
            self._room = reserved

    def count(self, device: str, allocation: Allocation | None) -> None:
        if allocation is not None and allocation.account is None:
            allocation.charge(self._live[self._home(device)])

    def begin(self, inputs: Sequence[Tensor]) -> None:
        for x in inputs:
            for part in parts(x):
                if part.allocation is not None and part.allocation.account is None:
                    part.allocation.charge(self._paid)

    def end(self, fetched: Sequence[Tensor], kept: Sequence[Tensor], stored: Sequence[Tensor]) -> None:
        """A reply counts in full even if it is a broadcast. An input that is kept may be copied out of its body."""
        if self._is_text:
            counted_items([x.shape for x in fetched])
        more = 0
        for own in {part.allocation for whole in kept for part in parts(whole) if part.device == "cpu"}:
            if own and own.is_borrowed and own.account is self._paid and is_lesser_part(own.size, self._body_size):
                more += own.size
        more += sum([x.nbytes for whole in stored for x in parts(whole) if x.device != "cpu"])
        for x in [part for whole in fetched for part in parts(whole)]:
            text = item_count(x.shape) * TEXT_BYTES << (x.dtype in dtypes.COMPLEXES) if self._is_text else 0
            held = x.allocation.size if x.device == "cpu" and x.allocation else 0
            more += text + max(x.nbytes - held, 0)
            self.reply_bytes += text or max(x.nbytes - held, 0)
            if held and x.allocation and not text:
                self.fetched.add(x.allocation)
        self.expect("cpu", more, self._is_text * self.reply_bytes * _TEXT_SECONDS)

    def _is_covered(self, op: Op, arguments: Arguments) -> bool:
        """An exact cost takes as long as a small op. A quick bound will do, if that much is reserved already."""
        if (cost := costs.at_most(op, arguments)) is None or self._on_host.live + cost.size > self._room:
            return False
        if self._unreported + cost.seconds > _REPORT_SECONDS:
            return False
        self._unreported += cost.seconds
        return True

    def _before(self, op: Op, key: DispatchKey, arguments: Arguments) -> None:
        types, operands = op.infer(arguments), op.operands(arguments)
        device, target = operands[0].device if operands else arguments["device"], arguments.get("device")
        if device == CLUSTER:  # the workers count what each task takes beside its result
            known = [kind for kind in types if type(kind) is not DependsOnData]
            self.expect(device, sum([kind.nbytes for kind in known]))
            if key is DispatchKey.Meta and len(known) < len(types):
                raise Unknowable
        elif type(types[0]) is DependsOnData or type(types[-1]) is DependsOnData:
            self._pay(device, costs.of(op, arguments, operands, [TensorType((0,), kind.dtype) for kind in types]))
            if key is DispatchKey.Meta:
                raise Unknowable
            types = _counted(op, arguments, types)
            self._pay(device, _cost(device, op, arguments, operands, types))
        elif device.startswith(("cpu", "cuda", "xla")) and costs.is_view(op, arguments, types[0]):
            self._pay(device, costs.NOTHING)
        else:
            self._pay(device, _cost(device, op, arguments, operands, types))
        if target not in (None, device):  # by way of the host
            self.expect("cpu", types[0].nbytes)
            self.expect(target, types[0].nbytes * (1 + (self._home(target) is self._home("cpu") and target != "cpu")))

    def _pay(self, device: str, cost: Cost) -> None:
        seconds = cost.seconds if self._home(device).name == "cpu" else cost.seconds / _CARD_SPEED
        self.expect(device, cost.size, seconds if seconds <= self._max_work else 0)
        if seconds > self._max_work:
            raise TooLargeError(
                f"it would take about {seconds:.3g} seconds of one core, and cannot be stopped halfway; the limit is "
                f"{self._max_work:g}, so do it in parts"
            )


def _cost(device: str, op: Op, arguments: Arguments, operands: Sequence[Tensor], types: Sequence[TensorType]) -> Cost:
    cost = costs.of(op, arguments, operands, types)
    if not device.startswith("cuda"):
        return cost
    return Cost(cost.size + scratch.beyond_numpy(op, arguments, operands, types[0]), cost.seconds)


def _counted(op: Op, arguments: Arguments, types: Sequence[TensorType]) -> Sequence[TensorType]:
    """Where reading a count would cost as much as the op, its bound does."""

    def count(x: Tensor, what: Hashable, most: int) -> int:
        if isinstance(what, tuple):
            return min(max(int(x.numpy().sum(dtype=float) * (int(what[1]) if x.size == 1 else 1)), 0), most)
        return int(np.count_nonzero(x.data)) if what == "nonzero" and x.device == "cpu" else most

    with contextlib.suppress(InvalidArgumentError):  # the kernel says what is wrong
        return counted(op, arguments, types, count)
    return [TensorType((0,), kind.dtype) for kind in types]
