"""The devices and the dispatcher, and a plan's run on them: place the inputs, interpret it, and collect the results."""

import contextlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError, TensordError, show
from tensord.spec.evaluation import evaluator
from tensord.spec.ops import OPS
from tensord.spec.program import AbstractInput, Program
from tensord_service import autograd
from tensord_service.backends import Backend, Device
from tensord_service.backends.meta import kernels as meta_kernels
from tensord_service.backends.meta import memory
from tensord_service.backends.xla import replays
from tensord_service.backends.xla.device import XlaDevice
from tensord_service.dispatch import hooks, state, tracing
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import transfers
from tensord_service.engine.interpreter import blamed, run_plan
from tensord_service.engine.mode_stacks import Stacks
from tensord_service.engine.planning.cache import PlanCache
from tensord_service.engine.planning.plan import Plan, ResolvedRefs
from tensord_service.kernels import comparisons, overrides
from tensord_service.modes import masked
from tensord_service.modes.masked.tensor import Masked
from tensord_service.modes.registry import ModeRegistry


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
        self.modes = ModeRegistry()
        self.backends = backends
        # For a name that no device here has: one that stands for a worker's, or else an error.
        self.find_remote_device: Callable[[str, DeviceError], Device] | None = None
        self._found: dict[str, Device] = {}
        overrides.register(self.dispatcher, self.device)
        comparisons.register(self.dispatcher)
        autograd.register(self.dispatcher)
        masked.register(self.dispatcher)
        meta_kernels.register(self.dispatcher)
        for backend in backends:
            backend.register(self.dispatcher)
        self.plans = PlanCache(self.dispatcher, self.device)

    def devices(self) -> list[Device]:
        return [device for backend in self.backends for device in backend.devices()]

    def device(self, name: str) -> Device:
        if name in self._found:
            return self._found[name]
        try:
            device = self._own_device(name)
        except DeviceError as refusal:
            if self.find_remote_device is None:
                raise
            device = self.find_remote_device(name, refusal)
        return self._found.setdefault(device.name, device)

    def run(self, program: Program, held: ResolvedRefs | None = None) -> Outcome:
        """Plan a program and run it, with no admission and no meter."""
        held = held or {}
        return self.execute(self.plans.get_or_build(hooks.request.get(), program, held, False), program, held)

    def execute(
        self, plan: Plan, program: Program, held: ResolvedRefs, reply_pool: BufferPool | None = None
    ) -> Outcome:
        meter, stacks = hooks.meter.get(), Stacks(program, self.modes) if plan.changes_modes else None
        started = perf_counter()
        inputs = {name: self._placed(program, name, held.get(name)) for name in program.inputs}
        uploaded = perf_counter()
        try:
            with self.evaluating():
                if meter:
                    meter.begin(list(inputs.values()))
                device = self.device(program.device)
                if isinstance(device, XlaDevice) and program.identity and not stacks and _are_plain(inputs, device):
                    results = self._replayed(plan, program, inputs, device)
                else:
                    results = run_plan(plan, program, inputs, stacks.states if stacks else (), reply_pool)
                    if not plan.is_static:
                        transfers.finish(self.device, results.values())
                if meter:
                    meter.end(*leaving(plan, program, results))
        except TensordError as error:
            raise blamed(error, program.steps) from None

        computed = perf_counter()
        outputs = {name: self._download(results[name]) for name in plan.fetch}
        stored = {name: self._download(results[name]) for name in program.store}
        copying = uploaded - started + perf_counter() - computed
        kept = {name: transfers.retain(self.device(results[name].device), results[name]) for name in program.keep}
        return Outcome(outputs, stacks.reports() if stacks else {}, kept, stored, copying)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """In this block ops go to the dispatcher, which starts from a clean state."""
        token, unsettled, earlier = evaluator.set(self.dispatcher.call), tracing.unchecked_ops.set({}), state.snapshot()
        state.restore(state.CLEAN)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            state.restore(earlier)
            evaluator.reset(token)
            tracing.unchecked_ops.reset(unsettled)

    def close(self) -> None:
        self.plans.clear()
        for backend in self.backends:
            backend.close()

    def _replayed(
        self, plan: Plan, program: Program, inputs: dict[str, Tensor], device: XlaDevice
    ) -> dict[str, Tensor]:
        """Launch the executables that the plan's last run on `xla` did, or else run the plan and record them."""
        leaves = {name: x.data for name, x in inputs.items()}
        scalars = array("d", [program.steps[step].args[name] for _, step, name in plan.scalars]).tobytes()
        if (known := plan.replay) and known[0] == scalars and known[1].matches(leaves):
            return {name: device.tensor(value) for name, value in device.start().replay(known[1], leaves).items()}

        with replays.recording(leaves) as recording:
            del leaves
            results = run_plan(plan, program, inputs, ())
            transfers.finish(self.device, results.values())
        stays = all(step.args.get("device") in (None, device.name) for step in program.steps)
        if stays and _are_plain(results, device) and (new := recording.replay({n: x.data for n, x in results.items()})):
            plan.replay = scalars, new
        return results

    def _own_device(self, name: str) -> Device:
        for backend in self.backends:
            if device := backend.find(name):
                return device
        raise DeviceError(f"there is no device {show(name)} here; use {', '.join(d.name for d in self.devices())}")

    def _download(self, x: Tensor) -> Array:
        return transfers.download(self.device(x.device), x)

    def _keys_of(self, name: str) -> DispatchKeySet:
        return memory.KEYS if memory.current.get() else self.device(name).keys

    def _placed(self, program: Program, name: str, resident: Tensor | AbstractInput | None) -> Tensor:
        """Data goes to the program's device, and a ref stays where it is, unless the input names its own."""
        try:
            source = program.inputs[name]
            if isinstance(source, np.ndarray):
                return transfers.upload(self.device(program.device_of(name)), source)
            assert isinstance(resident, Tensor)
            home, target = self.device(resident.device), self.device(program.input_devices.get(name, resident.device))
            return resident if target is home else transfers.upload(target, transfers.download(home, resident))
        except TensordError as error:
            raise error.with_fields(input=name) from None


def leaving(plan: Plan, program: Program, results: Mapping[str, Tensor]) -> list[list[Tensor]]:
    """Return what is fetched, what is kept, and what is stored."""
    return [[results[name] for name in names] for names in (plan.fetch, program.keep, program.store)]


def _are_plain(values: Mapping[str, Tensor], device: Device) -> bool:
    return all(x.device == device.name and not isinstance(x, Masked) for x in values.values())
