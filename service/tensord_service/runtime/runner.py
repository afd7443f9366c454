"""Run a program: find its inputs, check it, send each step through the dispatcher, and collect the results."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensord.spec import tensor
from tensord.spec.binding import evaluator
from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError, TensordError, show
from tensord.spec.ops import OPS
from tensord.spec.ops.gradients import require_real, track
from tensord.spec.program import Program, Ref
from tensord_service import autograd
from tensord_service.backends import Backend, Device, defaults
from tensord_service.backends.meta import kernels as meta_kernels
from tensord_service.backends.meta import sketch
from tensord_service.dispatch import notes, state
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes import masked
from tensord_service.modes.registry import Modes
from tensord_service.runtime import placing
from tensord_service.runtime.checking import Checker
from tensord_service.runtime.leases import Leases
from tensord_service.runtime.stacking import Stacks
from tensord_service.runtime.stepping import blamed, run_steps


class Outcome(NamedTuple):
    """Nothing has changed on the service yet: `Leases.commit` makes `kept` resident."""

    outputs: dict[str, Array]
    reports: dict[str, Any]
    kept: dict[str, Tensor]
    copy_seconds: float  # of the run, spent on the way to the device and back


class Runner:
    def __init__(self, backends: Sequence[Backend], lease_seconds: float = 3600) -> None:
        self.dispatcher = Dispatcher(OPS.values(), self._keys_of)
        self.leases = Leases(lease_seconds)
        self.modes = Modes()
        self._backends = backends
        self._found: dict[str, Device] = {}
        defaults.register(self.dispatcher, self.device)
        autograd.register(self.dispatcher)
        masked.register(self.dispatcher)
        meta_kernels.register(self.dispatcher)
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
        stacks = Stacks(program, self.modes) if program.has_stacks else None

        values: dict[str, Tensor] = {}
        types: dict[str, tensor.Tensor] = {}
        for name, source in program.inputs.items():
            if isinstance(source, Ref):
                types[name] = values[name] = self._resident(name, source)
            elif isinstance(source, np.ndarray):
                types[name] = tensor.TensorType(source.shape, source.dtype)
        checker = Checker(program.steps, types)
        fetch = checker.outs[-1] if program.fetch is None else program.fetch
        checker.require_known("fetch", fetch)
        checker.require_known("keep", program.keep)

        started = perf_counter()
        for name in program.inputs:
            values[name] = self._placed(program, name, values.get(name))
        uploaded = perf_counter()
        token, unsettled = evaluator.set(self.dispatcher.call), notes.unsettled.set({})
        try:
            with state.using(state.CLEAN), np.errstate(all="ignore"):
                for name in program.tracked:
                    values[name] = tracked(name, values[name])
                states = stacks.states if stacks else ()
                run_steps(program.steps, checker, values, {*fetch, *program.keep}, program.device, states)
                placing.finish(self.device, [values[name] for name in (*fetch, *program.keep)])
        except TensordError as error:
            raise blamed(error, program.steps) from None
        finally:
            evaluator.reset(token)
            notes.unsettled.reset(unsettled)
        computed = perf_counter()
        outputs = {name: placing.download(self.device(values[name].device), values[name]) for name in fetch}
        copying = uploaded - started + perf_counter() - computed
        kept = {name: placing.retain(self.device(values[name].device), values[name]) for name in program.keep}
        return Outcome(outputs, stacks.reports() if stacks else {}, kept, copying)

    def close(self) -> None:
        self.leases.clear()
        for backend in self._backends:
            backend.close()

    def _keys_of(self, name: str) -> DispatchKeySet:
        return sketch.KEYS if sketch.current.get() else self.device(name).keys

    def _resident(self, name: str, ref: Ref) -> Tensor:
        try:
            return self.leases.get(ref.name)
        except TensordError as error:
            raise error.having(input=name) from None

    def _placed(self, program: Program, name: str, resident: Tensor | None) -> Tensor:
        """Data goes to the program's device, and a ref stays where it is, unless the input names its own."""
        try:
            source = program.inputs[name]
            if isinstance(source, np.ndarray):
                return placing.upload(self.device(program.placed.get(name, program.device)), source)
            assert resident is not None
            own, target = self.device(resident.device), self.device(program.placed.get(name, resident.device))
            return resident if target is own else placing.upload(target, placing.download(own, resident))
        except TensordError as error:
            raise error.having(input=name) from None


def tracked(name: str, x: Tensor) -> Any:
    try:
        require_real("an input that has requires_grad", x)
    except TensordError as error:
        raise error.having(input=name) from None
    return track(x)
