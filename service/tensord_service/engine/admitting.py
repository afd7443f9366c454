"""Run a program for a tenant: work out what it will need, wait for that, and count what it really takes."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensord.spec.errors import NotAcceptableError, TensordError, TooLargeError
from tensord.spec.program import Program, Step
from tensord_service.dispatch import budget, notes
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import holdings
from tensord_service.engine.context import RequestContext
from tensord_service.engine.metering import Meter, Unknowable
from tensord_service.engine.rehearsing import Rehearsal
from tensord_service.engine.replaying import Memo
from tensord_service.engine.runner import Checked, Held, Outcome
from tensord_service.engine.stepping import blamed
from tensord_service.scheduler.admission import Memory

_WORTH_REHEARSING = 4 << 20  # bytes for each step; the rehearsal then costs little beside the run
_FEW_REPORTED, _REPORTED_BYTES = 512, 3072
_NEGLIGIBLE = 1 << 20
_MEMO_BYTES, _MEMO_VALUE_BYTES = 1 << 19, 1024  # the first limits how many hold on to executables
_GRADIENT = 4  # roughly, times the memory of the way there


def run(context: RequestContext, program: Program, *, is_text: bool = False) -> tuple[Outcome, int]:
    """Gives the outcome, and the memory that its reply will hold."""
    held = holdings.find(context, program)
    return execute(context, check(context, program, held), held, is_text)


def check(context: RequestContext, program: Program, held: Held) -> Checked:
    key = None if program.identity is None else _memo_key(program, held)
    known: Checked | None = key and context.engine.memos.get(key)  # type: ignore[assignment]
    if known:
        return known._replace(program=program)
    checked = context.engine.runner.check(program, held)
    if checked.stacks:
        expect_reports(context, program)
    elif key and not checked.checker.is_waiting:
        checked = checked._replace(memo=Memo())
        size = _MEMO_BYTES + len(checked.checker.last_use) * _MEMO_VALUE_BYTES
        context.engine.memos.put(key, checked._replace(program=None), size)  # type: ignore[arg-type]
    return checked


def _memo_key(program: Program, held: Held) -> Hashable:
    """All that may differ between programs of one identity, but for their inputs' values."""
    inputs: list[Any] = [held.get(name, source) for name, source in program.inputs.items()]
    return (
        *(program.identity, program.scalars, program.device, program.disable, len(program.modes)),
        *map(tuple, (program.fetch or (), program.keep, program.store, program.placed.items(), program.tracked)),
        *[(x.dtype, x.shape, x.device if isinstance(x, Tensor) else None) for x in inputs],
    )


def execute(context: RequestContext, checked: Checked, held: Held, is_text: bool) -> tuple[Outcome, int]:
    runner = context.engine.runner
    _admit(context, checked, held, is_text)
    meter, memo = Meter(context, context.demand, is_text), checked.memo
    token = budget.meter.set(meter)
    try:
        outcome = runner.execute(checked, held)
        if memo:
            memo.seconds = max(memo.seconds, meter.seconds)
        context.fetched = meter.fetched  # so that they count, even if their refs go before the reply has
        return outcome, meter.reply_bytes
    finally:
        budget.meter.reset(token)


def expect_reports(context: RequestContext, program: Program) -> None:
    """A mode may describe every tensor of every op that it sees."""
    seen = sum([(len(program.modes) + len(step.modes)) * _tensors_in(step) for step in program.steps])
    if seen > _FEW_REPORTED:
        context.add_inputs(context.engine.host, seen * _REPORTED_BYTES)
        context.reserve({})


def _tensors_in(step: Step) -> int:
    return len(step.op.operands(step.args, str)) + len(step.out or "x")


def _admit(context: RequestContext, checked: Checked, held: Held, is_text: bool) -> None:
    """The sum of all results is quick to find, and will do if it is modest. Else the program is rehearsed."""
    engine, program, checker = context.engine, checked.program, checked.checker
    home = engine.home(program.device)
    rough = checker.result_bytes * (_GRADIENT if checker.last_grad >= 0 else 1)
    nominal = rough + checker.input_bytes
    is_modest = nominal <= min(home.quota // 8, _WORTH_REHEARSING * max(len(program.steps), 1))
    if not is_modest or rough > max(home.free(context.owner) // 2, _NEGLIGIBLE):
        known = checked.memo.forecasts if checked.memo else {}
        forecast = known.get(is_text) or known.setdefault(is_text, _rehearsed(context, checked, held, is_text))
    else:
        forecast = _Forecast()
        forecast.demand(home, rough, 0)
    for name, source in program.inputs.items():
        device, given = holdings.device_of(context, program, name), held.get(name, source)
        is_moved = isinstance(given, Tensor) and name in program.placed and device != given.device
        if is_moved or (isinstance(given, np.ndarray) and device != "cpu"):
            context.add_inputs(engine.home(device), given.nbytes)  # type: ignore[union-attr]
            context.add_inputs(engine.host, given.nbytes * is_moved)  # type: ignore[union-attr]
    unloaded, whole = holdings.unloaded(context, program, held), forecast.peaks.copy()
    for entry, device in set(unloaded.values()):
        whole[engine.home(device)] += entry.nbytes
    try:
        context.require_possible(whole)
    except TooLargeError as error:
        raise blamed(error.having(step=forecast.first_past(error.allowed or 0)), program.steps) from None
    for name, (entry, device) in unloaded.items():
        try:
            held[name] = holdings.load(context, entry, device)
        except TensordError as error:
            raise error.having(input=name) from None
    context.reserve(forecast.peaks, max(forecast.seconds, checked.memo.seconds if checked.memo else 0))


class _Forecast:
    def __init__(self) -> None:
        self.peaks, self.seconds = defaultdict[Memory, int](int), 0.0
        self._records: list[tuple[int, int | None]] = []

    def demand(self, memory: Memory, size: int, seconds: float) -> int:
        self.seconds += seconds
        if size > self.peaks[memory]:
            self.peaks[memory] = size
            self._records.append((size, notes.step.get() if notes.step.get() >= 0 else None))
        return self.peaks[memory]

    def first_past(self, size: int) -> int | None:
        """The step at which the program first needs more than this, or else that of its peak."""
        steps = [step for needed, step in self._records if needed > size] or [step for _, step in self._records[-1:]]
        return steps[0] if steps else None


def _rehearsed(context: RequestContext, checked: Checked, held: Held, is_text: bool) -> _Forecast:
    """It goes as far as shapes tell. A failure is left for the run to meet, unless it is that of a limit."""
    forecast = _Forecast()
    token = budget.meter.set(Meter(context, forecast.demand, is_text))
    try:
        with contextlib.suppress(Unknowable):
            Rehearsal(context.engine.runner, checked.program, held).run()
    except TensordError as error:
        if isinstance(error, TooLargeError | NotAcceptableError):
            raise
    finally:
        budget.meter.reset(token)
    return forecast
