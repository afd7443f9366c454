"""Run a program: check every step by its rule, then send each through the dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError, TooLargeError, show
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Arguments, Op, bind, evaluator
from tensord.spec.program import Program
from tensord.spec.sizes import extent
from tensord_service.backends import Backend, Device
from tensord_service.dispatch import state
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.inline import leave_event_loop
from tensord_service.modes import new_mode

INLINE_ELEMENTS = 1 << 13
MAX_MODES = 16


class Outcome(NamedTuple):
    outputs: dict[str, Array]
    reports: dict[str, Any]
    copy_seconds: float  # of the run, spent on the way to the device and back


class Runner:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self.dispatcher = Dispatcher(OPS.values())
        self._backends = backends
        for backend in backends:
            backend.register(self.dispatcher)

    def devices(self) -> list[Device]:
        return [device for backend in self._backends for device in backend.devices()]

    def device(self, name: str) -> Device:
        for backend in self._backends:
            if device := backend.find(name):
                return device
        raise DeviceError(f"there is no device {show(name)} here; use {', '.join(d.name for d in self.devices())}")

    def run(self, program: Program) -> Outcome:
        device = self.device(program.device)
        if len(program.modes) > MAX_MODES:
            raise TooLargeError(f"a request may have {MAX_MODES} modes, and this one has {len(program.modes)}")
        modes = [new_mode(name) for name in program.modes]

        types = _walk(program, program.inputs, Op.infer)
        if sum([extent(value.shape) for value in types.values()]) > INLINE_ELEMENTS:
            leave_event_loop()

        started = perf_counter()
        inputs = {name: device.upload(array) for name, array in program.inputs.items()}
        uploaded = perf_counter()
        token = evaluator.set(self.dispatcher.call)
        try:
            with state.using(state.Snapshot(tuple(modes))):
                values = _walk(program, inputs, bind)
        finally:
            evaluator.reset(token)
        computed = perf_counter()
        outputs = {name: device.download(values[name]) for name in program.fetch}
        copying = uploaded - started + perf_counter() - computed
        return Outcome(outputs, {name: mode.report() for name, mode in zip(program.modes, modes, strict=True)}, copying)

    def close(self) -> None:
        for backend in self._backends:
            backend.close()


def _walk(
    program: Program, inputs: Mapping[str, Any], evaluate: Callable[[Op, Arguments], Sequence[Any]]
) -> dict[str, Any]:
    values = dict(inputs)
    for step in program.steps:
        arguments = {**step.args, **{name: values[step.args[name]] for name in step.op.tensors}}
        values.update(zip(step.out, evaluate(step.op, arguments), strict=True))
    return values
