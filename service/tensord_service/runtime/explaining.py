"""Explain a program: run it on the Meta key, and describe each value, each step, the guards and the peak memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensord.spec import gaps
from tensord.spec.binding import bind, evaluator
from tensord.spec.dtypes import NAMES, DType, bool_
from tensord.spec.errors import TensordError
from tensord.spec.layouts import Layout
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.program import Described, Program, Ref
from tensord.spec.symbolic.guards import Guards
from tensord.spec.tensor import TensorType
from tensord_service.backends.meta import kernels, sketch
from tensord_service.backends.meta.layouts import layout_of
from tensord_service.backends.xla import ir
from tensord_service.dispatch import notes, state
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.keys import DispatchKey, autograd_key
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes.masked.tensor import Masked
from tensord_service.runtime.checking import Checker
from tensord_service.runtime.runner import Runner, tracked
from tensord_service.runtime.stacking import Stacks
from tensord_service.runtime.stepping import run_steps
from tensord_service.shapes.meta import FLAGS, ShapeMeta


class _Seen(NamedTuple):
    """All that is told of a tensor. It does not hold the tensor's memory."""

    layout: Layout
    dtype: DType
    device: str
    is_masked: bool
    nodes: Sequence[ir.Value]

    @classmethod
    def of(cls, x: Tensor) -> "_Seen":
        nodes = [part.data for part in _parts(x) if isinstance(part.data, ir.Value)]
        return cls(layout_of(x), x.dtype, x.device, isinstance(x, Masked), nodes)


def _parts(x: Tensor) -> Sequence[Tensor]:
    return (x.plain, x.mask) if isinstance(x, Masked) else (x,)


class Explainer:
    """For one program. The caller has `guards` collecting."""

    def __init__(self, runner: Runner, program: Program, guards: Guards) -> None:
        self._runner, self._program, self._guards = runner, program, guards
        self._sketch = sketch.Sketch(runner.device, program.symbols)
        self._resident: dict[object, Allocation] = {}  # these outlive the program
        self._seen: dict[str, _Seen] = {}
        self._steps: list[dict[str, Any]] = []
        self._layouts: dict[Layout, dict[str, Any]] = {}

    def explain(self) -> dict[str, Any]:
        tokens = evaluator.set(self._runner.dispatcher.call), sketch.current.set(self._sketch)
        try:
            with state.using(state.CLEAN):
                self._run()
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]
        return self._document()

    def _run(self) -> None:
        program = self._program
        device = self._runner.device(program.device).name
        states = Stacks(program, self._runner.modes).states if program.has_stacks else ()
        values = {name: self._input(name) for name in program.inputs}
        self._seen = {name: _Seen.of(x) for name, x in values.items()}
        checker = Checker(program.steps, {name: TensorType(x.shape, x.dtype) for name, x in values.items()})
        checker.require_known("fetch", program.fetch or ())
        checker.require_known("keep", program.keep)
        for name in program.tracked:
            values[name] = tracked(name, values[name])
        run_steps(program.steps, checker, values, {*(program.fetch or ()), *program.keep}, device, states, self._step)
        # An input that is kept may be copied out of the request's body.
        kept = [part.allocation for name in program.keep for part in _parts(values[name])]
        self._sketch.ledger.add(sum([own.size for own in kept if own and own.is_borrowed]))

    def _step(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        step = self._program.steps[notes.step.get()]
        self._sketch.names = iter(step.symbols)
        with notes.watching(op) as noted:
            results: Sequence[Tensor] = bind(op, arguments)
        self._seen.update(zip(step.out or (), map(_Seen.of, results), strict=False))
        key = self._sketch.key_of(next((x.device for x in (*op.operands(arguments), *results)), self._program.device))
        keys = noted.get("dispatch", "DispatchKeySet()").replace(DispatchKey.Meta.name, key.name)
        keys = keys.replace(DispatchKey.AutogradOther.name, autograd_key(key).name)
        self._steps.append({"op": op.name, "out": step.out, "dispatch": keys, "casts": noted.get("casts", [])})
        return results

    def _input(self, name: str) -> Tensor:
        program, source = self._program, self._program.inputs[name]
        try:
            if isinstance(source, Ref):
                parts = self._from_ref(name, source)
            else:
                if not isinstance(source, Described):
                    source = Described(Layout.packed(source.shape), source.dtype, gaps.is_masked(source))
                parts = self._new(source, self._runner.device(program.placed.get(name, program.device)).name)
        except TensordError as error:
            raise error.having(input=name) from None
        return Masked(*parts) if parts[1:] else parts[0]

    def _new(self, source: Described, device: str, *, is_borrowed: bool = True) -> list[Tensor]:
        kinds = [(source.layout, source.dtype), *[(Layout.packed(source.layout.shape), bool_)] * source.is_masked]
        parts = []
        for layout, dtype in kinds:
            memory = Allocation(self._sketch.ledger, math.prod(layout.shape) * dtype.itemsize, is_borrowed)
            parts.append(kernels.placed(self._sketch, layout, dtype, device, memory))
        return parts

    def _from_ref(self, name: str, ref: Ref) -> list[Tensor]:
        x = self._runner.leases.get(ref.name)
        source = Described(Layout.packed(x.shape if ref.shape is None else ref.shape), x.dtype, isinstance(x, Masked))
        if ref.shape is None:
            parts = [
                kernels.placed(self._sketch, layout_of(part), part.dtype, x.device, self._held(part))
                for part in _parts(x)
            ]
        else:
            parts = self._new(source, x.device, is_borrowed=False)
            self._resident.update({object(): part.allocation for part in parts if part.allocation})
        target = self._runner.device(self._program.placed.get(name, x.device)).name
        return parts if target == x.device else self._new(source, target)

    def _held(self, x: Tensor) -> Allocation:
        real = x.allocation or object()
        if real not in self._resident:
            self._resident[real] = Allocation(self._sketch.ledger, x.allocation.size if x.allocation else x.nbytes)
        return self._resident[real]

    def _document(self) -> dict[str, Any]:
        program, simplified = self._program, self._guards.simplified
        document = {
            "guards": self._guards.listed(),
            "values": {name: self._described(seen) for name, seen in self._seen.items() if name.isprintable()},
            "symbols": {name: {**new, "max": simplified(new["max"])} for name, new in self._sketch.symbols.items()},
            "steps": self._steps,
            "peak_bytes": self._sketch.ledger.highest(simplified),
            "resident_bytes": simplified(sum([held.size for held in self._resident.values()])),
        }
        if any(seen.nodes for seen in self._seen.values()):
            wanted = [*(program.fetch or ()), *program.keep] or [
                name for s in program.steps[-1:] for name in s.out or ()
            ]
            document["ir"] = ir.text([node for name in dict.fromkeys(wanted) for node in self._seen[name].nodes])
        return document

    def _described(self, seen: _Seen) -> dict[str, Any]:
        if (layout := self._layouts.get(seen.layout)) is None:
            sizes, strides, [offset] = (
                tuple(map(self._guards.simplified, part)) for part in (*seen.layout[:2], [seen.layout.offset])
            )
            meta = ShapeMeta(sizes, strides, offset)
            layout = {"shape": sizes, "strides": strides, "storage_offset": offset}
            layout = self._layouts[seen.layout] = layout | {name: getattr(meta, name) for name in ("numel", *FLAGS)}
        return {"dtype": NAMES[seen.dtype], **layout, "device": seen.device} | (
            {"masked": True} if seen.is_masked else {}
        )
