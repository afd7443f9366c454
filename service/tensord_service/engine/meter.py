"""Count a program's memory and work, op by op and before each runs. A dry run on the Meta key is counted alike."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tensord.spec.errors import InvalidArgumentError, TooLargeError
from tensord.spec.ops import casts
from tensord.spec.ops.data_dependent import resolve_shapes
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.tensor import DependsOnData, TensorType
from tensord.spec.wire.json_encoder import count_reply_items
from tensord_service.backends.cluster import NAME as CLUSTER
from tensord_service.backends.cpu.backend import is_worth_copying_out
from tensord_service.backends.cuda import costs as cuda_costs
from tensord_service.backends.meta import layouts
from tensord_service.backends.meta.kernels import donated_operand
from tensord_service.dispatch import hooks
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import AUTOGRAD_KEYS, BACKEND_KEYS, DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine.context import RequestContext
from tensord_service.engine.planning import costs
from tensord_service.engine.planning.costs import Cost
from tensord_service.engine.transfers import parts
from tensord_service.scheduler.resources import Memory

_RECORDING, _RECORD_BYTES = {DispatchKey.XLA, DispatchKey.Meta, *AUTOGRAD_KEYS}, 1536
_DEFERRING = {DispatchKey.XLA, DispatchKey.Meta, DispatchKey.Cluster}  # their kernels only add to a graph
_REPORT_SECONDS = 0.005
_GPU_SPEED = 100  # in cores


class DataDependentShape(BaseException):
    """A dry run has come to a shape that depends on data."""


class OpRecordMeter(hooks.MeterHooks):
    """Counts the ops that leave a record: on a tape, in a lazy graph, or in a dry run. A step may have many."""

    def __init__(self, context: RequestContext) -> None:
        self._context, self._records = context, 0

    def run(self, kernel: Callable[..., Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
        self._note(keys.highest())
        return super().run(kernel, op, keys, arguments)

    def _note(self, key: DispatchKey) -> None:
        if key in _RECORDING:
            self._records += 1
            if not self._records % 256:
                self._context.reserve_op_records(self._records * _RECORD_BYTES)


class Meter(OpRecordMeter):
    """`demand` is told of the bytes that the program is about to have in a memory, and of the seconds that it adds.

    It returns what is then reserved there, and is not called while that is enough. `prepaid` seconds are reserved.
    """

    def __init__(
        self, context: RequestContext, demand: Callable[[Memory, int, float], int], is_text: bool, prepaid: float = 0
    ) -> None:
        super().__init__(context)
        self._home, self._demand, self._is_text = context.engine.memory_of, demand, is_text
        self._memo = context.engine.plans.memo(context.tenant)
        self._live: defaultdict[Memory, MemoryCounter]
        self._live, self._paid = defaultdict(MemoryCounter), MemoryCounter()
        self._on_host, self._room = self._live[context.engine.host], 0
        self._reported, self._checked, self._is_in_long_op = prepaid, 0.0, False
        self.seconds = 0.0
        self.reply_bytes = 0  # beside the tensors in `fetched`
        self.fetched: set[Allocation] = set()

    def run(self, kernel: Callable[..., Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
        self._note(key := keys.highest())
        is_decomposed = op.is_composite and not (key is DispatchKey.CPU and costs.has_cpu_kernel(op, arguments))
        does_work = not (is_decomposed or Tag.BACKEND_INDEPENDENT in op.tags or key > BACKEND_KEYS[-1])
        seconds = self._before(op, key, arguments) if does_work else 0
        return self._charged(
            seconds > self._context.long_op_seconds and key not in _DEFERRING, kernel, op, keys, arguments
        )

    def run_resolved(
        self, kernel: Callable[..., Any], operands: Sequence[Any], size: int, seconds: float, *, is_fused: bool
    ) -> Sequence[Tensor]:
        self.reserve("cpu", size, seconds)
        is_long = seconds > self._context.long_op_seconds and not is_fused  # a fused group can stop between blocks
        return self._charged(is_long, kernel, operands)

    def reserve(self, device: str, size: int, seconds: float = 0) -> None:
        self.seconds += seconds
        has_room = device == "cpu" and self._on_host.live + size <= self._room
        if has_room and self.seconds < self._checked + _REPORT_SECONDS:
            return
        live = self._live[home := self._home(device)]
        reserved = self._demand(home, live.live + size, max(self.seconds - self._reported, 0))
        self._reported, self._checked = max(self._reported, self.seconds), self.seconds
        if live is self._on_host:
            self._room = reserved

    def charge(self, device: str, allocation: Allocation | None) -> None:
        if allocation is not None and allocation.account is None:
            allocation.charge(self._live[self._home(device)])

    def begin(self, inputs: Sequence[Tensor]) -> None:
        for x in inputs:
            for part in parts(x):
                if part.allocation is not None and part.allocation.account is None:
                    part.allocation.charge(self._paid)

    def end(self, fetched: Sequence[Tensor], kept: Sequence[Tensor], stored: Sequence[Tensor]) -> None:
        """An input that is kept may be copied out of its request's body."""
        if self._is_text:
            count_reply_items([x.shape for x in fetched])
        more, seconds = 0, 0.0
        for memory in {part.allocation for whole in kept for part in parts(whole) if part.device == "cpu"}:
            is_input = memory is not None and memory.is_borrowed and memory.account is self._paid
            if memory and is_input and is_worth_copying_out(memory.size, self._context.body_size):
                more += memory.size
        for whole in stored:
            more += sum([x.nbytes for x in parts(whole) if x.device != "cpu"])
        for x in chain.from_iterable(map(parts, fetched)):
            held = x.allocation.size if x.device == "cpu" and x.allocation else 0
            cost = costs.reply(x, held, self._is_text)
            more, seconds = more + cost.size, seconds + cost.seconds
            self.reply_bytes += cost.size - max(x.nbytes - held, 0) if self._is_text else cost.size
            if held and x.allocation and not self._is_text:
                self.fetched.add(x.allocation)
        self.reserve("cpu", more, seconds)

    def _charged(self, is_long: bool, kernel: Callable[..., Sequence[Tensor]], *arguments: Any) -> Sequence[Tensor]:
        """Run a kernel, and charge its results to the program."""
        if is_long and not self._is_in_long_op:  # a plug-in's kernel may call others
            self._context.begin_long_op()
            self._is_in_long_op = True
            try:
                results = kernel(*arguments)
            finally:
                self._is_in_long_op = False
                self._context.end_long_op()
        else:
            results = kernel(*arguments)
        for x in results:
            if (memory := x.allocation) is not None and memory.size > costs.NEGLIGIBLE_BYTES and memory.account is None:
                memory.charge(self._on_host if x.device == "cpu" else self._live[self._home(x.device)])
        return results

    def _before(self, op: Op, key: DispatchKey, arguments: Arguments) -> float:
        """Wait until there is room for a primitive, and return its estimated seconds."""
        device, types, cost = self._memo.get(_priced, op, arguments)
        target, is_known = arguments.get("device"), not any(type(kind) is DependsOnData for kind in types)
        operands = op.operands(arguments)
        if is_known and any(x.is_donated for x in operands) and device != CLUSTER and cost.size:
            reused = donated_operand(op, arguments, types[0])
            cost = cost if reused is None else Cost(cost.size - reused.nbytes, cost.seconds)
        seconds = self._pay(device, cost)
        if not is_known and key is DispatchKey.Meta:
            raise DataDependentShape
        if not is_known and device != CLUSTER:
            types = _counted(op, arguments, types)
            seconds = self._pay(device, _cost(device, op, arguments, operands, types))
        if target not in (None, device):  # by way of the host
            self.reserve("cpu", types[0].nbytes)
            self.reserve(target, types[0].nbytes * (1 + (self._home(target) is self._home("cpu") and target != "cpu")))
        return seconds

    def _pay(self, device: str, cost: Cost) -> float:
        seconds = cost.seconds if self._home(device).name == "cpu" else cost.seconds / _GPU_SPEED
        limit = self._context.engine.settings.max_step_work
        self.reserve(device, cost.size, seconds if seconds <= limit else 0)
        require_within_work_limit(seconds, limit)
        return seconds


def require_within_work_limit(seconds: float, limit: float) -> None:
    if seconds > limit:
        raise TooLargeError(
            f"it would take about {seconds:.3g} seconds of one core, and cannot be stopped halfway; the limit is "
            f"{limit:g}, so do it in parts"
        )


class _Priced(NamedTuple):
    device: str
    types: Sequence[TensorType]
    cost: Cost  # without the results whose shapes depend on data


def _priced(op: Op, arguments: Arguments) -> _Priced:
    types, operands = op.infer(arguments), op.operands(arguments)
    types = [kind if type(kind) is DependsOnData else TensorType(kind.shape, kind.dtype) for kind in types]
    device = operands[0].device if operands else arguments["device"]
    known = [kind for kind in types if type(kind) is not DependsOnData]
    if device == CLUSTER:  # the workers count what each task takes beside its result
        cost = Cost(sum([kind.nbytes for kind in known]), 0)
    elif len(known) < len(types):
        cost = costs.of(op, arguments, operands, [TensorType((0,), kind.dtype) for kind in types])
    elif device.startswith(("cpu", "cuda", "xla")) and _is_view(op, arguments, types[0]):
        cost = costs.NOTHING
    else:
        cost = _cost(device, op, arguments, operands, types)
    return _Priced(device, types, cost)


def _is_view(op: Op, arguments: Arguments, result: TensorType) -> bool:
    """On a device that has strides."""
    if op.function in (casts.astype, casts.to_device):
        return bool(arguments["x"].dtype == result.dtype)
    return layouts.view_layout(op, arguments, result.shape) is not None


def _cost(device: str, op: Op, arguments: Arguments, operands: Sequence[Tensor], types: Sequence[TensorType]) -> Cost:
    cost = costs.of(op, arguments, operands, types)
    if not device.startswith("cuda"):
        return cost
    return Cost(cost.size + cuda_costs.extra_bytes(op, arguments, operands, types[0]), cost.seconds)


def _counted(op: Op, arguments: Arguments, types: Sequence[TensorType]) -> Sequence[TensorType]:
    """Where reading a count would cost as much as the op, its bound does."""

    def count(x: Tensor, what: Hashable, most: int) -> int:
        if isinstance(what, tuple):
            return min(max(int(x.numpy().sum(dtype=float) * (int(what[1]) if x.size == 1 else 1)), 0), most)
        return int(np.count_nonzero(x.data)) if what == "nonzero" and x.device == "cpu" else most

    with contextlib.suppress(InvalidArgumentError):  # the kernel says what is wrong
        return resolve_shapes(op, arguments, types, count)
    return [TensorType((0,), kind.dtype) for kind in types]
