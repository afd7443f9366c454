"""Admit a planned program: reserve its peak memory and a slot to run in, and load the named tensors that it reads."""

import contextlib
from collections import defaultdict

import numpy as np

from tensord.spec.errors import NotAcceptableError, TensordError, TooLargeError
from tensord.spec.program import Program
from tensord_service.dispatch import hooks, tracing
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import RequestContext
from tensord_service.engine.dry_run import DryRun
from tensord_service.engine.interpreter import name_failed_op
from tensord_service.engine.meter import DataDependentShape, Meter, require_within_work_limit
from tensord_service.engine.planning.plan import Estimate, Plan, ResolvedRefs
from tensord_service.scheduler.resources import Memory

_DRY_RUN_BYTES = 4 << 20  # with this much data for each step, a dry run costs little beside the real run
_UNCOUNTED_REPORT_TENSORS, _REPORT_BYTES_PER_TENSOR = 512, 3072
_NEGLIGIBLE_BYTES = 1 << 20


def admit(context: RequestContext, plan: Plan, program: Program, refs: ResolvedRefs) -> None:
    """Reserve the program's peak memory, waiting in the queue if it is not free.

    Named tensors are loaded into `refs`.
    """
    engine, estimate = context.engine, plan.estimate
    peaks: defaultdict[Memory, int] = defaultdict(int)
    try:
        require_within_work_limit(plan.slowest_op[0], engine.settings.max_step_work)
    except TooLargeError as error:
        raise name_failed_op(error.with_fields(step=plan.slowest_op[1]), program.steps) from None
    if plan.changes_modes:
        count_reports(context, program)
    if not plan.is_static:
        if _needs_dry_run(context, plan, program):
            estimate = plan.dry_run = plan.dry_run or _dry_run(context, plan, program, refs)
        else:
            peaks[engine.memory_of(program.device)] = plan.dynamic_bytes
        _count_transfers(context, program, refs)
    for device, size in estimate.peaks.items():
        peaks[engine.memory_of(device)] += size

    unloaded = tensor_registry.find_unloaded(context, program, refs) if refs else {}
    with_loads = peaks.copy()
    for entry, device in set(unloaded.values()):
        with_loads[engine.memory_of(device)] += entry.nbytes
    try:
        context.require_possible(with_loads)
    except TooLargeError as error:
        step = estimate.first_step_past(error.allowed or 0)
        raise name_failed_op(error.with_fields(step=step), program.steps) from None
    for name, (entry, device) in unloaded.items():
        try:
            refs[name] = tensor_registry.load(context, entry, device)
        except TensordError as error:
            raise error.with_fields(input=name) from None
    context.reserve(peaks, plan.seconds)


def count_reports(context: RequestContext, program: Program) -> None:
    """Count the memory of the modes' reports as overhead. A mode may describe every tensor of every op."""
    tensor_count = 0
    for step in program.steps:
        tensors = len(step.op.operands(step.args, str)) + (len(step.out) if step.out else 1)
        tensor_count += tensors * (len(program.modes) + len(step.modes))
    if tensor_count > _UNCOUNTED_REPORT_TENSORS:
        context.add_overhead(context.engine.host, tensor_count * _REPORT_BYTES_PER_TENSOR)
        context.require_possible({context.engine.host: 0})


def _count_transfers(context: RequestContext, program: Program, refs: ResolvedRefs) -> None:
    """Count the copies of the inputs that must be moved to another device. A move goes through the host."""
    for name, source in program.inputs.items():
        device, x = tensor_registry.device_of(context, program, name), refs.get(name, source)
        is_moved = isinstance(x, Tensor) and name in program.input_devices and device != x.device
        if is_moved or (isinstance(x, np.ndarray) and device != "cpu"):
            context.add_overhead(context.engine.memory_of(device), x.nbytes)  # type: ignore[union-attr]
            context.add_overhead(context.engine.host, x.nbytes * is_moved)  # type: ignore[union-attr]


def _needs_dry_run(context: RequestContext, plan: Plan, program: Program) -> bool:
    """Return whether the program is too large to be admitted on a rough estimate.

    Only a dry run on meta tensors can tell how much memory modes, autograd and devices other than the CPU will use.
    """
    memory = context.engine.memory_of(program.device)
    rough_bytes = plan.dynamic_bytes + sum(plan.estimate.peaks.values())
    nominal_bytes = rough_bytes + plan.input_bytes + plan.elements  # a broadcast takes no memory, but the ops on it may
    is_small = nominal_bytes <= min(memory.quota // 8, _DRY_RUN_BYTES * max(len(program.steps), 1))
    return not is_small or rough_bytes > max(memory.free(context.tenant) // 2, _NEGLIGIBLE_BYTES)


def _dry_run(context: RequestContext, plan: Plan, program: Program, refs: ResolvedRefs) -> Estimate:
    """Run the program on meta tensors, up to the first shape that depends on data, and return its peak memory.

    An error is left for the real run to raise, unless it is that a limit has been exceeded.
    """
    estimate = Estimate()

    def record_peak(memory: Memory, size: int, seconds: float) -> int:
        estimate.record(memory.name, size, None if tracing.step.get() < 0 else tracing.step.get())
        return estimate.peaks.get(memory.name, 0)

    token = hooks.meter.set(meter := Meter(context, record_peak, plan.is_text))
    try:
        with contextlib.suppress(DataDependentShape):
            DryRun(context.engine.runner, program, refs).run()
    except TensordError as error:
        if isinstance(error, TooLargeError | NotAcceptableError):
            raise
    finally:
        hooks.meter.reset(token)
    plan.seconds = max(plan.seconds, meter.seconds)
    return estimate
