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

_LARGEST_GROUP = 128  # in ops, which bounds the time between two checks of the deadline


def fuse(plan: Plan, arrays: NumpyArrays) -> None:
    """Replace the plan's pointwise instructions with groups, each of which grows backwards from its last op."""
    uses = Counter([slot for instruction in plan.instructions for slot in instruction.reads])
    uses.update(plan.results.values())
    types, pending, fused = plan.types, plan.instructions, []
    while pending:
        root = pending.pop()
        split = _reduction_split(root, types)
        if root.inferred is None or not (root.inferred.pointwise or split):
            fused.append(root)
            continue

        members, views = [root], list[Instruction]()
        if split or _is_fusible(root):
            shape, uses_in_group = types[root.reads[0] if split else root.writes[0]].shape, Counter(root.reads)
            while pending and len(members) + len(views) < _LARGEST_GROUP:
                last = pending[-1]
                if last.inferred and last.inferred.is_view:
                    views.append(pending.pop())
                elif (
                    _is_fusible(last)
                    and types[slot := last.writes[0]].shape == shape
                    and 0 < uses_in_group[slot] == uses[slot]
                ):
                    members.append(pending.pop())
                    uses_in_group.update(last.reads)
                else:
                    break
        fused += [root if split and len(members) == 1 else _build_group(members[::-1], split, types, arrays), *views]
    plan.instructions = fused[::-1]


def _is_fusible(instruction: Instruction) -> bool:
    return bool(instruction.inferred and instruction.inferred.pointwise and instruction.inferred.pointwise.is_fusible)


def _reduction_split(instruction: Instruction, types: Sequence[Any]) -> Split | None:
    """Return how a reduction splits its operand, if it could consume that operand one part at a time."""
    kernel = instruction.inferred and instruction.inferred.kernel
    if not isinstance(kernel, Reduction) or Tag.SELECTS_INDEX in instruction.op.tags:
        return None
    x = types[instruction.reads[0]]
    split = kernel.choose_split(x.shape, x.meta.strides)
    return split if split and split.is_outermost else None


def _build_group(members: Sequence[Any], split: Split | None, types: Sequence[Any], arrays: NumpyArrays) -> Instruction:
    """Return one instruction that runs all the members. If there is a `split`, the last member is a reduction."""
    root, pointwise = members[-1], members[:-1] if split else members
    outputs, tensors, scalars = [member.writes[0] for member in pointwise], dict[int, None](), {}
    for member in pointwise:
        for slot in member.reads:
            if types[slot] is None:
                scalars[slot] = member.inferred.pointwise.rounding
            else:
                tensors[slot] = None
    reads = [*[slot for slot in tensors if slot < outputs[0] or slot not in outputs], *scalars]
    positions = {slot: position for position, slot in enumerate((*reads, *outputs))}
    ops = [(member.inferred.pointwise, [positions[slot] for slot in member.reads]) for member in pointwise]
    kernel = PointwiseKernel(arrays, ops, len(reads) - len(scalars), list(scalars.values()))

    group = Instruction(members[0].step, root.op, {}, reads, root.writes, root.inferred, kernel)
    group.size, group.is_fused = kernel.scratch_bytes, len(members) > 1
    group.seconds = sum([member.inferred.cost.seconds for member in members[:-1]])
    if split:
        group.kernel, part_count = partial(kernel.reduce, root.inferred.kernel, split), len(split.edges) - 1
        group.size += types[outputs[-1]].nbytes * min(arrays.threads.count, part_count) // part_count
    return group
