"""Explain a program: run it on meta tensors, and describe each value, each step, the guards and the peak memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensord.spec.dtypes import NAMES, DType
from tensord.spec.evaluation import bind
from tensord.spec.layouts import Layout
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.program import Program
from tensord.spec.symbolic.guards import Guards
from tensord_service.backends.meta.layouts import layout_of
from tensord_service.backends.xla import ir
from tensord_service.dispatch import hooks, tracing
from tensord_service.dispatch.keys import DispatchKey, autograd_key
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine.dry_run import DryRun
from tensord_service.engine.planning.plan import ResolvedRefs
from tensord_service.engine.runner import Runner
from tensord_service.engine.transfers import parts
from tensord_service.modes.masked.tensor import Masked
from tensord_service.shapes.meta import FLAGS, ShapeMeta


class _TensorSummary(NamedTuple):
    """What the explanation says about a tensor. Unlike the tensor, it keeps no allocation alive."""

    layout: Layout
    dtype: DType
    device: str
    is_masked: bool
    nodes: Sequence[ir.Value]

    @classmethod
    def of(cls, x: Tensor) -> "_TensorSummary":
        nodes = [part.data for part in parts(x) if isinstance(part.data, ir.Value)]
        return cls(layout_of(x), x.dtype, x.device, isinstance(x, Masked), nodes)


class Explainer:
    """Builds the reply of `/v1/explain` for one program. The caller must have `guards` collecting meanwhile."""

    def __init__(self, runner: Runner, program: Program, refs: ResolvedRefs, guards: Guards) -> None:
        self._dry_run, self._program, self._guards = DryRun(runner, program, refs), program, guards
        self._meta_context = self._dry_run.meta_context
        self._summaries: dict[str, _TensorSummary] = {}
        self._steps: list[dict[str, Any]] = []
        self._layouts: dict[Layout, dict[str, Any]] = {}

    def explain(self) -> dict[str, Any]:
        values = self._dry_run.run(self._record_inputs, self._run_step)
        # An input that is kept may be copied out of the request's body.
        kept = [part.allocation for name in self._program.keep for part in parts(values[name])]
        copied_bytes = sum([allocation.size for allocation in kept if allocation and allocation.is_borrowed])
        self._meta_context.memory_log.add(copied_bytes)
        return self._document()

    def _record_inputs(self, inputs: dict[str, Tensor]) -> None:
        self._summaries.update({name: _TensorSummary.of(x) for name, x in inputs.items()})

    def _run_step(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        step = self._program.steps[tracing.step.get()]
        self._meta_context.names = iter(step.symbols)
        with tracing.collecting(op) as facts:
            results: Sequence[Tensor] = bind(op, arguments)
        self._summaries.update(zip(step.out or (), map(_TensorSummary.of, results), strict=False))

        # Report the keys that the step would have on its real device.
        device = next((x.device for x in (*op.operands(arguments), *results)), self._program.device)
        key = self._meta_context.key_of(device)
        keys = facts.get("dispatch", "DispatchKeySet()").replace(DispatchKey.Meta.name, key.name)
        keys = keys.replace(DispatchKey.AutogradOther.name, autograd_key(key).name)
        self._steps.append({"op": op.name, "out": step.out, "dispatch": keys, "casts": facts.get("casts", [])})
        return results

    def _document(self) -> dict[str, Any]:
        program, simplified = self._program, self._guards.simplified
        document = {
            "guards": self._guards.to_strings(),
            "values": {name: self._describe(x) for name, x in self._summaries.items() if name.isprintable()},
            "symbols": {
                name: {**symbol, "max": simplified(symbol["max"])}
                for name, symbol in self._meta_context.symbols.items()
            },
            "steps": self._steps,
            "peak_bytes": self._meta_context.memory_log.peak_bytes(simplified),
            "resident_bytes": simplified(sum([allocation.size for allocation in self._dry_run.resident.values()])),
        }
        if any(x.nodes for x in self._summaries.values()):
            outputs = [*(program.fetch or ()), *program.keep, *program.store]
            outputs = outputs or [name for step in program.steps[-1:] for name in step.out or ()]
            document["ir"] = ir.text([node for name in dict.fromkeys(outputs) for node in self._summaries[name].nodes])
        return document

    def _describe(self, summary: _TensorSummary) -> dict[str, Any]:
        if (layout := self._layouts.get(summary.layout)) is None:
            hooks.request.get().check()
            sizes, strides, [offset] = (
                tuple(map(self._guards.simplified, part)) for part in (*summary.layout[:2], [summary.layout.offset])
            )
            meta = ShapeMeta(sizes, strides, offset)
            layout = {"shape": sizes, "strides": strides, "storage_offset": offset}
            layout = self._layouts[summary.layout] = layout | {name: getattr(meta, name) for name in ("numel", *FLAGS)}
        masked = {"masked": True} if summary.is_masked else {}
        return {"dtype": NAMES[summary.dtype], **layout, "device": summary.device, **masked}
