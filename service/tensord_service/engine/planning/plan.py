"""A plan: all that is known of a program before it runs. It depends on the inputs' metadata, and on no values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.program import AbstractInput, Step
from tensord_service.backends.cpu.specialization import Specialized
from tensord_service.backends.xla.replays import Replay
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine.planning.inference import Inferred

# By input, the tensor that its ref stands for. A stored tensor is only described until it is loaded.
ResolvedRefs: TypeAlias = dict[str, Tensor | AbstractInput]


class Slot(int):
    """The position of a tensor or a scalar in the interpreter's list of values."""

    __slots__ = ()


@dataclass(slots=True)
class Instruction:
    """One step, one primitive of a composite step, or a fused group. Without a `kernel` it goes to the dispatcher."""

    step: int
    op: Op
    arguments: Arguments  # with a `Slot` for each tensor and for each scalar that has one
    reads: Sequence[int]
    writes: Sequence[int]
    inferred: Inferred | None  # None if an operand's shape depends on data, so that the rule has yet to run
    kernel: Specialized | None = None
    operands: Callable[[Sequence[Any]], Sequence[Any]] = list  # picks what `reads` names from the values
    size: int = 0  # bytes of results and temporaries
    seconds: float = 0
    donors: Sequence[int] = ()  # operands at their last use, whose memory the result may take
    frees: Sequence[int] = ()
    is_guarded: bool = True  # False for a kernel that is too small to be worth a deadline check and the meter
    is_fused: bool = False
    fills_reply: bool = False


class Estimate:
    """The peak bytes of a program on each device."""

    def __init__(self) -> None:
        self.peaks: dict[str, int] = {}
        self._records: list[tuple[int, int | None]] = []

    def note(self, device: str, size: int, step: int | None) -> None:
        if size > self.peaks.get(device, 0):
            self.peaks[device] = size
            self._records.append((size, step))

    def first_step_past(self, size: int) -> int | None:
        """Return the step at which the program first needs more than this, or else that of its peak."""
        steps = [step for needed, step in self._records if needed > size] or [step for _, step in self._records[-1:]]
        return steps[0] if steps else None


@dataclass
class Plan:
    """The inputs have the first slots, in their order. Many requests may run one plan at once."""

    is_text: bool
    changes_modes: bool
    instructions: list[Instruction] = field(default_factory=list)
    types: list[Any] = field(default_factory=list)  # each slot's meta tensor, or None for a scalar
    waiting: dict[int, list[Instruction]] = field(default_factory=dict)  # by each slot whose shape depends on data
    constants: list[Any] = field(default_factory=list)  # the first value of each slot
    scalars: list[tuple[int, int, str]] = field(default_factory=list)  # a slot, and the step and argument that fill it
    guards: list[tuple[int, str, Callable[[float], bool]]] = field(default_factory=list)  # on such arguments
    unused: Sequence[int] = ()  # inputs
    fetch: Sequence[str] = ()
    results: dict[str, int] = field(default_factory=dict)  # the slots of all that is fetched, kept or stored

    # `estimate` covers the instructions whose costs follow from metadata. That is all of them if the plan `is_static`.
    estimate: Estimate = field(default_factory=Estimate)
    is_static: bool = True
    seconds: float = 0  # of one core; it grows to what the meter counts in a run
    longest: tuple[float, int] = (0, 0)  # the seconds of the longest such op, and its step
    other_bytes: int = 0  # roughly, what the other instructions allocate in all
    input_bytes: int = 0
    elements: int = 0  # a measure of its size: the elements of all inputs and results, with each size of 0 as 1

    # What earlier requests have found out.
    dry_run: Estimate | None = None
    replay: tuple[bytes, Replay] | None = None  # the executables that it launched on `xla`, and the scalars they hold

    def accepts(self, steps: Sequence[Step]) -> bool:
        """Whether the plan holds for these steps, which have its structure and may have other floats."""
        return not self.guards or all(guard(steps[step].args[name]) for step, name, guard in self.guards)
