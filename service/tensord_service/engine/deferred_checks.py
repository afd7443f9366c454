"""Check the steps that read a shape which depends on data, as soon as that shape is known."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensord.spec.errors import TensordError
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.engine.planning.inference import infer_types
from tensord_service.engine.planning.plan import Instruction, Plan, ValueSlot
from tensord_service.engine.planning.planner import require_names_for


class DeferredChecks:
    """The deferred checks of one run of a plan. Create it while `values` has only the inputs and the scalars."""

    def __init__(self, plan: Plan, values: Sequence[Any]) -> None:
        self._readers = plan.deferred_readers
        self._types = [value if planned is None else planned for planned, value in zip(plan.types, values, strict=True)]
        self._unknown_operands = Counter([reader.step for readers in self._readers.values() for reader in readers])

    def update(self, slots: Sequence[int], results: Sequence[Any]) -> None:
        """Record the shapes of an instruction's results, and check each step whose operands are now all known."""
        pending = list(zip(slots, results, strict=True))
        while pending:
            slot, x = pending.pop()
            if self._types[slot].shape is None and type(x) is not DependsOnData:
                self._types[slot] = TensorType(x.shape, x.dtype)
                for reader in self._readers.get(slot, ()):
                    self._unknown_operands[reader.step] -= 1
                    if not self._unknown_operands[reader.step]:
                        pending += zip(reader.writes, self._check(reader), strict=True)

    def _check(self, instruction: Instruction) -> Sequence[TensorType]:
        op = instruction.op
        try:
            types = infer_types(op, op.replace(instruction.arguments, self._types.__getitem__, ValueSlot)).types
            require_names_for(op, len(instruction.writes), len(types))
        except TensordError as error:
            raise error.with_fields(step=instruction.step) from None
        return types
