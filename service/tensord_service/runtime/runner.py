"""Run a program: find its inputs, check it, send each step through the dispatcher, and collect the results."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensord.spec import tensor
from tensord.spec.binding import evaluator
from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError, TensordError, TooLargeError, show
from tensord.spec.ops import OPS
from tensord.spec.program import Program, Ref
from tensord_service.backends import Backend, Device, defaults
from tensord_service.dispatch import state
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes import new_mode
from tensord_service.runtime.checking import Checker
from tensord_service.runtime.leases import Leases
from tensord_service.runtime.stepping import run_steps

MAX_MODES = 16


class Outcome(NamedTuple):
    """Nothing has changed on the service yet: `Leases.commit` makes `kept` resident."""

    outputs: dict[str, Array]
    reports: dict[str, Any]
    kept: dict[str, Tensor]
    copy_seconds: float  # of the run, spent on the way to the device and back


class Runner:
    def __init__(self, backends: Sequence[Backend], lease_seconds: float = 3600) -> None:
        self.dispatcher = Dispatcher(OPS.values(), lambda name: self.device(name).keys)
        self.leases = Leases(lease_seconds)
        self._backends = backends
        self._found: dict[str, Device] = {}
        defaults.register(self.dispatcher, self.device)
        for backend in backends:
            backend.register(self.dispatcher)

    def devices(self) -> list[Device]:
        return [device for backend in self._backends for device in backend.devices()]

    def device(self, name: str) -> Device:
        if name in self._found:
            return self._found[name]
        for backend in self._backends:
            if device := backend.find(name):
                self._found[device.name] = device
                return device
        raise DeviceError(f"there is no device {show(name)} here; use {', '.join(d.name for d in self.devices())}")

    def run(self, program: Program) -> Outcome:
        self.device(program.device)
        if len(program.modes) > MAX_MODES:
            raise TooLargeError(f"a request may have {MAX_MODES} modes, and this one has {len(program.modes)}")
        modes = [new_mode(name) for name in program.modes]

        values: dict[str, Tensor] = {}
        types: dict[str, tensor.Tensor] = {}
        for name, source in program.inputs.items():
            if isinstance(source, Ref):
                types[name] = values[name] = self._resident(name, source)
            else:
                types[name] = tensor.TensorType(source.shape, source.dtype)
        checker = Checker(program.steps, types)
        fetch = checker.outs[-1] if program.fetch is None else program.fetch
        checker.require_known("fetch", fetch)
        checker.require_known("keep", program.keep)

        started = perf_counter()
        for name in program.inputs:
            values[name] = self._placed(program, name, values.get(name))
        uploaded = perf_counter()
        token = evaluator.set(self.dispatcher.call)
        try:
            with state.using(state.Snapshot(tuple(modes))), np.errstate(all="ignore"):
                run_steps(program.steps, checker, values, {*fetch, *program.keep}, program.device)
        finally:
            evaluator.reset(token)
        computed = perf_counter()
        outputs = {name: self.device(values[name].device).download(values[name]) for name in fetch}
        copying = uploaded - started + perf_counter() - computed
        kept = {name: self.device(values[name].device).retain(values[name]) for name in program.keep}
        reports = {name: mode.report() for name, mode in zip(program.modes, modes, strict=True)}
        return Outcome(outputs, reports, kept, copying)

    def close(self) -> None:
        self.leases.clear()
        for backend in self._backends:
            backend.close()

    def _resident(self, name: str, ref: Ref) -> Tensor:
        try:
            return self.leases.get(ref.name)
        except TensordError as error:
            raise error.having(input=name) from None

    def _placed(self, program: Program, name: str, resident: Tensor | None) -> Tensor:
        """Data goes to the program's device, and a ref stays where it is, unless the input names its own."""
        try:
            source = program.inputs[name]
            if not isinstance(source, Ref):
                return self.device(program.placed.get(name, program.device)).upload(source)
            assert resident is not None
            own, target = self.device(resident.device), self.device(program.placed.get(name, resident.device))
            return resident if target is own else target.upload(own.download(resident))
        except TensordError as error:
            raise error.having(input=name) from None
