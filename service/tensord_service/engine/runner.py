"""Run a program: find its inputs, check it, send each step through the dispatcher, and collect the results."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensord.spec import tensor
from tensord.spec.binding import evaluator
from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError, TensordError, show
from tensord.spec.ops import OPS
from tensord.spec.ops.gradients import require_real, track
from tensord.spec.program import Described, Program
from tensord_service import autograd
from tensord_service.backends import Backend, Device, comparisons, defaults
from tensord_service.backends.meta import kernels as meta_kernels
from tensord_service.backends.meta import sketch
from tensord_service.dispatch import budget, notes, state
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import placing, replaying
from tensord_service.engine.checking import Checker
from tensord_service.engine.replaying import Memo
from tensord_service.engine.stacking import Stacks
from tensord_service.engine.stepping import blamed, run_steps
from tensord_service.modes import masked
from tensord_service.modes.registry import Modes

# By input, what its ref stands for. A stored tensor is only described until it is loaded.
Held: TypeAlias = dict[str, Tensor | Described]


class Checked(NamedTuple):
    program: Program
    checker: Checker
    stacks: Stacks | None
    fetch: Sequence[str]
    memo: Memo | None = None

    @property
    def wanted(self) -> set[str]:
        return {*self.fetch, *self.program.keep, *self.program.store}

    @property
    def states(self) -> Sequence[state.Snapshot]:
        return self.stacks.states if self.stacks else ()

    def leaving(self, values: Mapping[str, Tensor]) -> list[list[Tensor]]:
        """What is fetched, what is kept, and what is stored."""
        return [[values[name] for name in names] for names in (self.fetch, self.program.keep, self.program.store)]


class Outcome(NamedTuple):
    """Nothing has changed on the service yet."""

    outputs: dict[str, Array]
    reports: dict[str, Any]
    kept: dict[str, Tensor]
    stored: dict[str, Array]
    copy_seconds: float  # of the run, spent on the way to the device and back


class Runner:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self.dispatcher = Dispatcher(OPS.values(), self._keys_of)
        self.modes = Modes()
        self.backends = backends
        # For a name that no device here has: one that stands for a worker's, or else an error.
        self.elsewhere: Callable[[str, DeviceError], Device] | None = None
        self._found: dict[str, Device] = {}
        defaults.register(self.dispatcher, self.device)
        comparisons.register(self.dispatcher)
        autograd.register(self.dispatcher)
        masked.register(self.dispatcher)
        meta_kernels.register(self.dispatcher)
        for backend in backends:
            backend.register(self.dispatcher)

    def devices(self) -> list[Device]:
        return [device for backend in self.backends for device in backend.devices()]

    def device(self, name: str) -> Device:
        if name in self._found:
            return self._found[name]
        try:
            device = self._own_device(name)
        except DeviceError as refusal:
            if self.elsewhere is None:
                raise
            device = self.elsewhere(name, refusal)
        return self._found.setdefault(device.name, device)

    def run(self, program: Program, held: Held | None = None) -> Outcome:
        return self.execute(self.check(program, held or {}), held or {})

    def check(self, program: Program, held: Mapping[str, Tensor | Described]) -> Checked:
        self.device(program.device)
        stacks = Stacks(program, self.modes) if program.has_stacks else None
        types: dict[str, tensor.Tensor] = {}
        for name, source in program.inputs.items():
            given: Any = held.get(name, source)
            types[name] = tensor.TensorType(given.shape, given.dtype)
        checker = Checker(program.steps, types)
        fetch = checker.outs[-1] if program.fetch is None else program.fetch
        for field, names in (("fetch", fetch), ("keep", program.keep), ("store", program.store)):
            if names:
                checker.require_known(field, names)
        return Checked(program, checker, stacks, fetch)

    def execute(self, checked: Checked, held: Held) -> Outcome:
        program, meter = checked.program, budget.meter.get()
        started = perf_counter()
        values = {name: self._placed(program, name, held.get(name)) for name in program.inputs}
        uploaded = perf_counter()
        token, unsettled = evaluator.set(self.dispatcher.call), notes.unsettled.set({})
        try:
            with state.using(state.CLEAN), np.errstate(all="ignore"):
                if meter:
                    meter.begin(list(values.values()))
                if checked.memo is None:
                    self._step_by_step(checked, values)
                else:
                    step_by_step = partial(self._step_by_step, checked, values)
                    replaying.compute(checked.memo, program, self.device(program.device), values, step_by_step)
                if meter:
                    meter.end(*checked.leaving(values))
        except TensordError as error:
            raise blamed(error, program.steps) from None
        finally:
            evaluator.reset(token)
            notes.unsettled.reset(unsettled)
        computed = perf_counter()
        outputs = {name: self._download(values[name]) for name in checked.fetch}
        stored = {name: self._download(values[name]) for name in program.store} if program.store else {}
        copying = uploaded - started + perf_counter() - computed
        kept = {name: placing.retain(self.device(values[name].device), values[name]) for name in program.keep}
        return Outcome(outputs, checked.stacks.reports() if checked.stacks else {}, kept, stored, copying)

    def close(self) -> None:
        for backend in self.backends:
            backend.close()

    def _step_by_step(self, checked: Checked, values: dict[str, Tensor]) -> None:
        program = checked.program
        for name in program.tracked:
            values[name] = tracked(name, values[name])
        run_steps(program.steps, checked.checker, values, checked.wanted, program.device, checked.states)
        placing.finish(self.device, [values[name] for name in (*checked.fetch, *program.keep, *program.store)])

    def _own_device(self, name: str) -> Device:
        for backend in self.backends:
            if device := backend.find(name):
                return device
        raise DeviceError(f"there is no device {show(name)} here; use {', '.join(d.name for d in self.devices())}")

    def _download(self, x: Tensor) -> Array:
        return placing.download(self.device(x.device), x)

    def _keys_of(self, name: str) -> DispatchKeySet:
        return sketch.KEYS if sketch.current.get() else self.device(name).keys

    def _placed(self, program: Program, name: str, resident: Tensor | Described | None) -> Tensor:
        """Data goes to the program's device, and a ref stays where it is, unless the input names its own."""
        try:
            source = program.inputs[name]
            if isinstance(source, np.ndarray):
                return placing.upload(self.device(program.device_of(name)), source)
            assert isinstance(resident, Tensor)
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
