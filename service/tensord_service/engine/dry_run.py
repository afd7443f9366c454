"""Run a program on meta tensors, which have layouts and sizes in bytes but no data, like PyTorch's `meta` device."""

import math
from collections.abc import Callable, Sequence

from tensord.spec import missing
from tensord.spec.dtypes import bool_
from tensord.spec.errors import TensordError
from tensord.spec.evaluation import bind
from tensord.spec.layouts import Layout
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.program import AbstractInput, Program, Ref
from tensord_service.backends.meta import memory
from tensord_service.backends.meta.layouts import layout_of
from tensord_service.dispatch import hooks, tracing
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine.interpreter import run_plan
from tensord_service.engine.mode_stacks import ModeStacks
from tensord_service.engine.planning.liveness import find_last_uses
from tensord_service.engine.planning.plan import ResolvedRefs
from tensord_service.engine.planning.planner import InputType, Planner
from tensord_service.engine.runner import Runner, split_results
from tensord_service.engine.transfers import parts
from tensord_service.modes.masked.tensor import Masked


class DryRun:
    """One run of a program on meta tensors, through the same modes and autograd as a real run."""

    def __init__(self, runner: Runner, program: Program, refs: ResolvedRefs) -> None:
        self._runner, self._program, self._refs = runner, program, refs
        self.meta_context = memory.MetaContext(runner.device, program.symbols)
        self._memory_log = self.meta_context.memory_log
        self.resident: dict[object, Allocation] = {}  # the memory of the refs, which outlives the program

    def run(
        self,
        on_inputs: Callable[[dict[str, Tensor]], None] = lambda values: None,
        call: Callable[[Op, Arguments], Sequence[Tensor]] = bind,
    ) -> dict[str, Tensor]:
        """Return the results that are fetched, kept or stored.

        `on_inputs` sees the inputs, and `call` runs each step.
        """
        program, meter = self._program, hooks.meter.get()
        token = memory.current.set(self.meta_context)
        try:
            with self._runner.evaluating():
                inputs = {name: self._input(name) for name in program.inputs}
                on_inputs(inputs)
                stacks = ModeStacks(program, self._runner.modes) if program.changes_modes else None
                self._runner.device(program.device)
                plan = Planner(program, None).plan({name: InputType(x.dtype, x.shape) for name, x in inputs.items()})
                find_last_uses(plan, len(inputs))
                if meter:
                    meter.begin(list(inputs.values()))
                results = run_plan(plan, program, inputs, stacks.states if stacks else (), call=call)
                tracing.step.set(-1)
                if meter:
                    meter.end(*split_results(plan, program, results))
                return results
        finally:
            memory.current.reset(token)

    def _input(self, name: str) -> Tensor:
        source = self._program.inputs[name]
        try:
            if isinstance(source, Ref):
                tensors = self._from_ref(name, source)
            else:
                if not isinstance(source, AbstractInput):
                    source = AbstractInput(Layout.contiguous(source.shape), source.dtype, missing.is_masked(source))
                tensors = self._new_tensors(source, self._program.device_of(name))
        except TensordError as error:
            raise error.with_fields(input=name) from None
        return Masked(*tensors) if tensors[1:] else tensors[0]

    def _new_tensors(self, source: AbstractInput, device: str, *, is_borrowed: bool = True) -> list[Tensor]:
        """Return a meta tensor for an input's data, and a second for its mask if it has one."""
        layouts = [(source.layout, source.dtype)]
        if source.is_masked:
            layouts.append((Layout.contiguous(source.layout.shape), bool_))
        tensors = []
        for layout, dtype in layouts:
            allocation = Allocation(self._memory_log, math.prod(layout.shape) * dtype.itemsize, is_borrowed)
            tensors.append(self.meta_context.input_tensor(layout, dtype, self._runner.device(device).name, allocation))
        return tensors

    def _from_ref(self, name: str, ref: Ref) -> list[Tensor]:
        """Return the meta tensors for a ref. They have the real tensor's layout, unless the ref declares a shape."""
        x = self._refs[name]
        if isinstance(x, AbstractInput):
            source, device = x, self._program.device_of(name)
        else:
            source, device = AbstractInput(Layout.contiguous(x.shape), x.dtype, isinstance(x, Masked)), x.device
        if ref.shape is None and isinstance(x, Tensor):
            tensors = [
                self.meta_context.input_tensor(layout_of(part), part.dtype, device, self._resident_allocation(part))
                for part in parts(x)
            ]
        else:
            source = source if ref.shape is None else source._replace(layout=Layout.contiguous(ref.shape))
            tensors = self._new_tensors(source, device, is_borrowed=False)
            self.resident.update({object(): part.allocation for part in tensors if part.allocation})
        target = self._runner.device(self._program.input_devices.get(name, device)).name
        return tensors if target == tensors[0].device else self._new_tensors(source, target)

    def _resident_allocation(self, x: Tensor) -> Allocation:
        """Return the allocation that represents a real tensor's. Views of one tensor share it here too."""
        real = x.allocation or object()
        if real not in self.resident:
            self.resident[real] = Allocation(self._memory_log, x.allocation.size if x.allocation else x.nbytes)
        return self.resident[real]
