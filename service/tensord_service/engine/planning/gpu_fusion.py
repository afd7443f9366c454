"""The fusion pass for GPUs: mark the pointwise ops that may share one CUDA kernel.

The groups are formed as for the CPU. The plan does not know the device of these ops, nor whether a tape records them,
so the `Fuser` decides as it runs, and passes to the dispatcher whatever it cannot fuse.
"""

from collections import Counter

from tensord.spec.ops.definition import Tag
from tensord_service.backends.cuda.pointwise import Fuser
from tensord_service.engine.planning.plan import Instruction, Plan

MIN_ELEMENTS = 1 << 14  # a smaller result is not worth the time to compile a kernel for its group


def fuse(plan: Plan, fuser: Fuser) -> None:
    if plan.changes_modes:  # a mode must see every op
        return
    uses = Counter([slot for instruction in plan.instructions for slot in instruction.reads])
    uses.update(plan.results.values())

    uses_in_group = Counter[int]()
    for instruction in reversed(plan.instructions):
        if Tag.VIEW in instruction.op.tags:
            continue
        if not _is_candidate(instruction, plan):
            uses_in_group.clear()
            continue
        [slot] = instruction.writes
        if 0 < uses_in_group[slot] == uses[slot]:
            instruction.call = fuser.defer
        else:
            instruction.call = fuser.finish
            uses_in_group.clear()
        uses_in_group.update(instruction.reads)


def _is_candidate(instruction: Instruction, plan: Plan) -> bool:
    """Whether this is a large pointwise op that the planner has left to the dispatcher."""
    if Tag.POINTWISE not in instruction.op.tags or instruction.inferred is None or instruction.inferred.cost:
        return False
    return bool(plan.types[instruction.writes[0]].size >= MIN_ELEMENTS)
