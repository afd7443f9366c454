"""Run a program: check every step by its rule, then send each through the dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError, TooLargeError, show
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Arguments, Op, bind, evaluator
from tensord.spec.program import Program
from tensord.spec.sizes import extent
from tensord_service.backends import Backend
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.dispatch import state
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.inline import leave_event_loop
from tensord_service.modes import new_mode

INLINE_ELEMENTS = 1 << 13
MAX_MODES = 16


class Outcome(NamedTuple):
    outputs: dict[str, Array]
    reports: dict[str, Any]


class Runner:
    def __init__(self, pool: BufferPool, threads: int | None = None) -> None:
        self.dispatcher = Dispatcher(OPS.values())
        self.devices: dict[str, Backend] = {"cpu": CpuBackend(pool, threads)}
        for backend in self.devices.values():
            backend.register(self.dispatcher)

    def run(self, program: Program) -> Outcome:
        backend = self.devices.get(program.device)
        if backend is None:
            raise DeviceError(f"there is no device {show(program.device)} here; use {', '.join(self.devices)}")
        if len(program.modes) > MAX_MODES:
            raise TooLargeError(f"a request may have {MAX_MODES} modes, and this one has {len(program.modes)}")
        modes = [new_mode(name) for name in program.modes]

        types = _walk(program, program.inputs, Op.infer)
        if sum([extent(value.shape) for value in types.values()]) > INLINE_ELEMENTS:
            leave_event_loop()

        inputs = {name: backend.upload(array) for name, array in program.inputs.items()}
        token = evaluator.set(self.dispatcher.call)
        try:
            with state.using(state.Snapshot(tuple(modes))):
                values = _walk(program, inputs, bind)
        finally:
            evaluator.reset(token)
        outputs = {name: backend.download(values[name]) for name in program.fetch}
        return Outcome(outputs, {name: mode.report() for name, mode in zip(program.modes, modes, strict=True)})

    def close(self) -> None:
        for backend in self.devices.values():
            backend.close()


def _walk(
    program: Program, inputs: Mapping[str, Any], evaluate: Callable[[Op, Arguments], Sequence[Any]]
) -> dict[str, Any]:
    values = dict(inputs)
    for step in program.steps:
        arguments = {**step.args, **{name: values[step.args[name]] for name in step.op.tensors}}
        values.update(zip(step.out, evaluate(step.op, arguments), strict=True))
    return values
