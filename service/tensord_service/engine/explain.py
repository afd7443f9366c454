"""Explain a program: run it on the Meta key, and describe each value, each step, the guards and the peak memory."""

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


class _Seen(NamedTuple):
    """All that is told of a tensor. It does not hold the tensor's memory."""

    layout: Layout
    dtype: DType
    device: str
    is_masked: bool
    nodes: Sequence[ir.Value]

    @classmethod
    def of(cls, x: Tensor) -> "_Seen":
        nodes = [part.data for part in parts(x) if isinstance(part.data, ir.Value)]
        return cls(layout_of(x), x.dtype, x.device, isinstance(x, Masked), nodes)


class Explainer:
    """For one program. The caller has `guards` collecting."""

    def __init__(self, runner: Runner, program: Program, held: ResolvedRefs, guards: Guards) -> None:
        self._dry_run, self._program, self._guards = DryRun(runner, program, held), program, guards
        self._meta_context = self._dry_run.meta_context
        self._seen: dict[str, _Seen] = {}
        self._steps: list[dict[str, Any]] = []
        self._layouts: dict[Layout, dict[str, Any]] = {}

    def explain(self) -> dict[str, Any]:
        values = self._dry_run.run(self._see, self._step)
        # An input that is kept may be copied out of the request's body.
        kept = [part.allocation for name in self._program.keep for part in parts(values[name])]
        self._meta_context.memory_log.add(sum([own.size for own in kept if own and own.is_borrowed]))
        return self._document()

    def _see(self, inputs: dict[str, Tensor]) -> None:
        self._seen.update({name: _Seen.of(x) for name, x in inputs.items()})

    def _step(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        step = self._program.steps[tracing.step.get()]
        self._meta_context.names = iter(step.symbols)
        with tracing.collecting(op) as noted:
            results: Sequence[Tensor] = bind(op, arguments)
        self._seen.update(zip(step.out or (), map(_Seen.of, results), strict=False))
        key = self._meta_context.key_of(
            next((x.device for x in (*op.operands(arguments), *results)), self._program.device)
        )
        keys = noted.get("dispatch", "DispatchKeySet()").replace(DispatchKey.Meta.name, key.name)
        keys = keys.replace(DispatchKey.AutogradOther.name, autograd_key(key).name)
        self._steps.append({"op": op.name, "out": step.out, "dispatch": keys, "casts": noted.get("casts", [])})
        return results

    def _document(self) -> dict[str, Any]:
        program, simplified = self._program, self._guards.simplified
        document = {
            "guards": self._guards.to_strings(),
            "values": {name: self._described(seen) for name, seen in self._seen.items() if name.isprintable()},
            "symbols": {
                name: {**new, "max": simplified(new["max"])} for name, new in self._meta_context.symbols.items()
            },
            "steps": self._steps,
            "peak_bytes": self._meta_context.memory_log.peak_bytes(simplified),
            "resident_bytes": simplified(sum([held.size for held in self._dry_run.resident.values()])),
        }
        if any(seen.nodes for seen in self._seen.values()):
            wanted = [*(program.fetch or ()), *program.keep, *program.store] or [
                name for s in program.steps[-1:] for name in s.out or ()
            ]
            document["ir"] = ir.text([node for name in dict.fromkeys(wanted) for node in self._seen[name].nodes])
        return document

    def _described(self, seen: _Seen) -> dict[str, Any]:
        if (layout := self._layouts.get(seen.layout)) is None:
            hooks.request.get().check()
            sizes, strides, [offset] = (
                tuple(map(self._guards.simplified, part)) for part in (*seen.layout[:2], [seen.layout.offset])
            )
            meta = ShapeMeta(sizes, strides, offset)
            layout = {"shape": sizes, "strides": strides, "storage_offset": offset}
            layout = self._layouts[seen.layout] = layout | {name: getattr(meta, name) for name in ("numel", *FLAGS)}
        return {"dtype": NAMES[seen.dtype], **layout, "device": seen.device} | (
            {"masked": True} if seen.is_masked else {}
        )
