"""A step that reads a shape which depends on data is checked as soon as that shape is known."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensord.spec.errors import TensordError
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.engine.planning.inference import infer_types
from tensord_service.engine.planning.plan import Instruction, Plan, Slot
from tensord_service.engine.planning.planner import require_names_for


class DeferredChecks:
    """For one run of a plan, whose `values` hold only its inputs and scalars so far."""

    def __init__(self, plan: Plan, values: Sequence[Any]) -> None:
        self._waiting = plan.waiting
        self._types = [value if kind is None else kind for kind, value in zip(plan.types, values, strict=True)]
        self._unknown = Counter([instruction.step for readers in plan.waiting.values() for instruction in readers])

    def learn(self, slots: Sequence[int], results: Sequence[Any]) -> None:
        """Take note of some results, and check the steps that were waiting for their shapes."""
        learnt = list(zip(slots, results, strict=True))
        while learnt:
            slot, x = learnt.pop()
            if self._types[slot].shape is None and type(x) is not DependsOnData:
                self._types[slot] = TensorType(x.shape, x.dtype)
                for reader in self._waiting.get(slot, ()):
                    self._unknown[reader.step] -= 1
                    if not self._unknown[reader.step]:
                        learnt += zip(reader.writes, self._check(reader), strict=True)

    def _check(self, instruction: Instruction) -> Sequence[TensorType]:
        op = instruction.op
        try:
            types = infer_types(op, op.replace(instruction.arguments, self._types.__getitem__, Slot)).types
            require_names_for(op, len(instruction.writes), len(types))
        except TensordError as error:
            raise error.with_fields(step=instruction.step) from None
        return types
