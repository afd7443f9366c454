"""Rewrite a program so that it reads from disk only those parts of its named tensors that it needs.

A named tensor that is kept is not read at all: its lease holds the version on disk. One that is not loaded, and is only
sliced, is replaced by an input for each slice.
"""

import dataclasses
import math
from collections import defaultdict
from typing import NamedTuple

from tensord.spec.errors import TensordError
from tensord.spec.layouts import Layout
from tensord.spec.ops.indexing import getitem, selected_shape
from tensord.spec.program import UNNAMED_PREFIX, AbstractInput, Program, Ref, Step
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import RequestContext
from tensord_service.engine.planning.plan import ResolvedRefs
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.holds import Hold
from tensord_service.state.storage.strided import bytes_to_read


class _View(NamedTuple):
    """A tensor that basic indexing makes from an input, and the step that does so, which is None for the input."""

    input: str
    layout: Layout
    step: int | None = None


def narrow(context: RequestContext, program: Program, refs: ResolvedRefs) -> tuple[Program, dict[str, Hold]]:
    """Return the rewritten program, and a hold for each named tensor that it kept. `refs` is updated to match."""
    entries = {
        name: context.entries[source.name]
        for name, source in program.inputs.items()
        if type(source) is Ref and source.name in context.entries
    }
    holds = {
        name: tensor_registry.hold(context, entries[name], tensor_registry.device_of(context, program, name))
        for name in program.keep
        if name in entries
    }
    if holds:
        program = _without_holds(program, refs, holds)

    on_disk = {name: entry for name, entry in entries.items() if entry.resident is None}
    unloaded = {name: entry for name, entry in on_disk.items() if type(refs.get(name)) is AbstractInput}
    if unloaded and program.steps:
        views, needed = _find_views(program, unloaded)
        for name, parts in needed.items():
            if _is_worth_reading(context, unloaded[name], parts):
                program = _with_parts(context, program, refs, unloaded[name], views[name], parts)
    return program, holds


def _without_holds(program: Program, refs: ResolvedRefs, holds: dict[str, Hold]) -> Program:
    """Return the program without keeping these inputs, and without those of them that it has no other use for."""
    mentioned = {*(program.fetch or ()), *program.store}
    for step in program.steps:
        mentioned.update(step.op.operands(step.args, str), step.out or ())
    unused = holds.keys() - mentioned
    for name in unused:
        del refs[name]
    return dataclasses.replace(
        program,
        inputs={name: source for name, source in program.inputs.items() if name not in unused},
        keep=[name for name in program.keep if name not in holds],
        requires_grad=[name for name in program.requires_grad if name not in unused],
    )


def _find_views(program: Program, entries: dict[str, Entry]) -> tuple[dict[str, list[_View]], dict[str, list[_View]]]:
    """Return, for each input, the views that the program makes of it, and those whose elements it needs."""
    by_name = {name: _View(name, Layout.contiguous(entry.shape)) for name, entry in entries.items()}
    views, only_sliced = defaultdict[str, list[_View]](list), set[_View]()
    used = {*(program.fetch or ()), *program.keep, *program.store, *program.requires_grad}
    for position, step in enumerate(program.steps):
        operands = step.op.operands(step.args, str)
        has_modes = program.modes or step.modes or step.disable  # a mode must see the op as the caller wrote it
        is_slice = step.op.function is getitem and len(operands) == 1 and not has_modes
        if is_slice and (source := by_name.get(operands[0])) and (layout := _sliced(source.layout, step)):
            view = _View(source.input, layout, position)
            views[view.input].append(view)
            only_sliced.add(source)
            by_name.update(dict.fromkeys(step.out or (), view))
        else:
            used.update(operands)

    only_sliced -= {by_name[name] for name in used if name in by_name}
    needed = {
        name: [view for view in views[name] if view not in only_sliced]
        for name in views
        if _View(name, Layout.contiguous(entries[name].shape)) in only_sliced
    }
    return views, needed


def _sliced(layout: Layout, step: Step) -> Layout | None:
    """Return the layout after a step of basic indexing, or None if the key is invalid, which the planner reports."""
    try:
        shape = selected_shape(layout.shape, step.args["key"])
    except TensordError:
        return None
    return None if shape is None else layout.indexed(step.args["key"], shape)


def _is_worth_reading(context: RequestContext, entry: Entry, parts: list[_View]) -> bool:
    """Return whether to read these parts, rather than load the whole tensor and have it cached for later requests."""
    itemsize, elements = entry.dtype.itemsize, math.prod(entry.shape)
    if entry.nbytes > context.engine.host.quota // 2:
        return sum([math.prod(part.layout.shape) for part in parts]) < elements
    return 2 * sum([bytes_to_read(part.layout, itemsize) for part in parts]) <= elements * itemsize


def _with_parts(
    context: RequestContext, program: Program, refs: ResolvedRefs, entry: Entry, views: list[_View], parts: list[_View]
) -> Program:
    """Replace an input by its parts. The steps that sliced it keep their places, so that errors name the right step."""
    input = parts[0].input
    device = tensor_registry.device_of(context, program, input)
    inputs, input_devices, steps = dict(program.inputs), dict(program.input_devices), list(program.steps)
    names = {part: f"{UNNAMED_PREFIX}part{part.step}" for part in parts[1:]} | {parts[0]: input}
    for view, name in names.items():
        part = entry.part(view.layout)
        tensor_registry.pin(context, {f"~{part.version}": part})
        inputs[name], input_devices[name] = Ref(f"~{part.version}"), device
        refs[name] = tensor_registry.resolve_entry(context, part, device)

    for view in views:
        assert view.step is not None
        # A view that was only sliced further is no longer read, so any part can stand in for it.
        steps[view.step] = dataclasses.replace(steps[view.step], args={"x": names.get(view, input), "key": (...,)})
    return dataclasses.replace(program, inputs=inputs, input_devices=input_devices, steps=steps, identity=None)
