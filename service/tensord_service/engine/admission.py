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
from tensord_service.engine.interpreter import blamed
from tensord_service.engine.meter import DataDependentShape, Meter, require_within_work_limit
from tensord_service.engine.planning.plan import Estimate, Plan, ResolvedRefs
from tensord_service.scheduler.resources import Memory

_WORTH_A_DRY_RUN = 4 << 20  # bytes for each step; the dry run then costs little beside the real one
_FEW_REPORTED, _REPORTED_BYTES = 512, 3072
_NEGLIGIBLE = 1 << 20


def admit(context: RequestContext, plan: Plan, program: Program, held: ResolvedRefs) -> None:
    """Reserve the program's peak memory, waiting in the queue if it is not free. `held` gets the loaded tensors."""
    engine, estimate = context.engine, plan.estimate
    peaks: defaultdict[Memory, int] = defaultdict(int)
    try:
        require_within_work_limit(plan.longest[0], engine.settings.max_step_work)
    except TooLargeError as error:
        raise blamed(error.with_fields(step=plan.longest[1]), program.steps) from None
    if plan.changes_modes:
        count_reports(context, program)
    if not plan.is_static:
        if _needs_dry_run(context, plan, program):
            estimate = plan.dry_run = plan.dry_run or _dry_run(context, plan, program, held)
        else:
            peaks[engine.memory_of(program.device)] = plan.other_bytes
        _expect_transfers(context, program, held)
    for device, size in estimate.peaks.items():
        peaks[engine.memory_of(device)] += size

    unloaded = tensor_registry.unloaded(context, program, held) if held else {}
    with_loads = peaks.copy()
    for entry, device in set(unloaded.values()):
        with_loads[engine.memory_of(device)] += entry.nbytes
    try:
        context.require_possible(with_loads)
    except TooLargeError as error:
        raise blamed(error.with_fields(step=estimate.first_step_past(error.allowed or 0)), program.steps) from None
    for name, (entry, device) in unloaded.items():
        try:
            held[name] = tensor_registry.load(context, entry, device)
        except TensordError as error:
            raise error.with_fields(input=name) from None
    context.reserve(peaks, plan.seconds)


def count_reports(context: RequestContext, program: Program) -> None:
    """Count the reports from the next reservation on. A mode may describe every tensor of every op that it sees."""
    seen = 0
    for step in program.steps:
        seen += (len(program.modes) + len(step.modes)) * (len(step.op.operands(step.args, str)) + len(step.out or "x"))
    if seen > _FEW_REPORTED:
        context.add_overhead(context.engine.host, seen * _REPORTED_BYTES)
        context.require_possible({context.engine.host: 0})


def _expect_transfers(context: RequestContext, program: Program, held: ResolvedRefs) -> None:
    for name, source in program.inputs.items():
        device, given = tensor_registry.device_of(context, program, name), held.get(name, source)
        is_moved = isinstance(given, Tensor) and name in program.input_devices and device != given.device
        if is_moved or (isinstance(given, np.ndarray) and device != "cpu"):
            context.add_overhead(context.engine.memory_of(device), given.nbytes)  # type: ignore[union-attr]
            context.add_overhead(context.engine.host, given.nbytes * is_moved)  # type: ignore[union-attr]


def _needs_dry_run(context: RequestContext, plan: Plan, program: Program) -> bool:
    """Only a run on the Meta key tells what modes, tapes and other devices hold. A modest program can do without."""
    home, rough = context.engine.memory_of(program.device), plan.other_bytes + sum(plan.estimate.peaks.values())
    nominal = rough + plan.input_bytes + plan.elements  # a broadcast takes no memory, but the ops on it may
    is_modest = nominal <= min(home.quota // 8, _WORTH_A_DRY_RUN * max(len(program.steps), 1))
    return not is_modest or rough > max(home.free(context.tenant) // 2, _NEGLIGIBLE)


def _dry_run(context: RequestContext, plan: Plan, program: Program, held: ResolvedRefs) -> Estimate:
    """It goes as far as shapes tell. A failure is left for the real run to meet, unless it is that of a limit."""
    estimate = Estimate()

    def demand(memory: Memory, size: int, seconds: float) -> int:
        estimate.note(memory.name, size, None if tracing.step.get() < 0 else tracing.step.get())
        return estimate.peaks.get(memory.name, 0)

    token = hooks.meter.set(meter := Meter(context, demand, plan.is_text))
    try:
        with contextlib.suppress(DataDependentShape):
            DryRun(context.engine.runner, program, held).run()
    except TensordError as error:
        if isinstance(error, TooLargeError | NotAcceptableError):
            raise
    finally:
        hooks.meter.reset(token)
    plan.seconds = max(plan.seconds, meter.seconds)
    return estimate
