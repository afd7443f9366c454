"""The fusion pass: give each pointwise op its kernel, and let connected ones share one that works block by block.

A group has one result, which a reduction may consume at once. Every other op in it has the same shape and is read only
inside the group, so its result never exists as a whole. The ops of a group must be neighbours in the program, apart
from views, which move ahead of it. Thus no tensor has to exist earlier than it would without fusion.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensord.spec.ops.definition import Tag
from tensord_service.backends.cpu.arrays import NumpyArrays
from tensord_service.backends.cpu.pointwise import PointwiseKernel
from tensord_service.backends.cpu.reductions import Reduction, Split
from tensord_service.engine.planning.plan import Instruction, Plan

_LARGEST_GROUP = 128  # ops; the deadline is checked between blocks


def fuse(plan: Plan, arrays: NumpyArrays) -> None:
    uses = Counter([slot for instruction in plan.instructions for slot in instruction.reads])
    uses.update(plan.results.values())
    types, pending, fused = plan.types, plan.instructions, []
    while pending:
        root = pending.pop()
        cut = _cut(root, types)
        if root.inferred is None or not (root.inferred.pointwise or cut):
            fused.append(root)
            continue

        members, views = [root], list[Instruction]()
        if cut or _is_fusible(root):
            shape, inside = types[root.reads[0] if cut else root.writes[0]].shape, Counter(root.reads)
            while pending and len(members) + len(views) < _LARGEST_GROUP:
                last = pending[-1]
                if last.inferred and last.inferred.is_view:
                    views.append(pending.pop())
                elif (
                    _is_fusible(last)
                    and types[slot := last.writes[0]].shape == shape
                    and 0 < inside[slot] == uses[slot]
                ):
                    members.append(pending.pop())
                    inside.update(last.reads)
                else:
                    break
        fused += [root if cut and len(members) == 1 else _group(members[::-1], cut, types, arrays), *views]
    plan.instructions = fused[::-1]


def _is_fusible(instruction: Instruction) -> bool:
    return bool(instruction.inferred and instruction.inferred.pointwise and instruction.inferred.pointwise.is_fusible)


def _cut(instruction: Instruction, types: Sequence[Any]) -> Split | None:
    """Return the slabs of a reduction that could take its operand one slab at a time."""
    kernel = instruction.inferred and instruction.inferred.kernel
    if not isinstance(kernel, Reduction) or Tag.SELECTS_INDEX in instruction.op.tags:
        return None
    x = types[instruction.reads[0]]
    cut = kernel.choose_split(x.shape, x.meta.strides)
    return cut if cut and cut.is_outermost else None


def _group(members: Sequence[Any], cut: Split | None, types: Sequence[Any], arrays: NumpyArrays) -> Instruction:
    root, pointwise = members[-1], members[:-1] if cut else members
    made, tensors, scalars = [member.writes[0] for member in pointwise], dict[int, None](), {}
    for member in pointwise:
        for slot in member.reads:
            if types[slot] is None:
                scalars[slot] = member.inferred.pointwise.rounding
            else:
                tensors[slot] = None
    reads = [*[slot for slot in tensors if slot < made[0] or slot not in made], *scalars]
    positions = {slot: position for position, slot in enumerate((*reads, *made))}
    ops = [(member.inferred.pointwise, [positions[slot] for slot in member.reads]) for member in pointwise]
    kernel = PointwiseKernel(arrays, ops, len(reads) - len(scalars), list(scalars.values()))

    group = Instruction(members[0].step, root.op, {}, reads, root.writes, root.inferred, kernel)
    group.size, group.is_fused = kernel.scratch_bytes, len(members) > 1
    group.seconds = sum([member.inferred.cost.seconds for member in members[:-1]])
    if cut:
        group.kernel, slabs = partial(kernel.reduce, root.inferred.kernel, cut), len(cut.edges) - 1
        group.size += types[made[-1]].nbytes * min(arrays.threads.count, slabs) // slabs
    return group
