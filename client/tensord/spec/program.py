"""A program: inputs, steps, and the results wanted. Every request becomes one."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import TensordError
from tensord.spec.layouts import Layout
from tensord.spec.limits import CEILINGS
from tensord.spec.ops.definition import Op
from tensord.spec.sizes import Shape

MAX_STEPS, MAX_MODES = CEILINGS.steps, CEILINGS.modes
MAX_SAVED_BYTES = 16 << 20
UNNAMED_PREFIX = "\0"  # begins the name of a tensor that is written inside a step; no caller's name is unprintable
KEPT_BY_PREFIX = (
    "key:"  # in `release`, before an Idempotency-Key: all that the request with that key has kept, or would
)
DISABLE_OPTIONS = ("subclasses", "all")


def template_id(text: str) -> str:
    """The id under which a service remembers the steps that have this JSON text."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


class Ref(NamedTuple):
    """A tensor that the service holds. An explanation may take it to have a symbolic `shape`."""

    name: str
    shape: Shape | None = None


class AbstractInput(NamedTuple):
    """An input without data, for an explanation."""

    layout: Layout
    dtype: DType
    is_masked: bool

    @property
    def shape(self) -> Shape:
        return self.layout.shape


class ModeSpec(NamedTuple):
    """A mode, as a request names it. Its report goes under `id`, if it has one."""

    name: str
    settings: Mapping[str, Any] = {}
    id: str | None = None


@dataclass(slots=True)
class Step:
    """One op. In `args`, a tensor is the name of an input or of an earlier result."""

    op: Op
    args: Mapping[str, Any]
    out: Sequence[str] | None  # None for the op's own names
    modes: Sequence[ModeSpec] = ()  # on top of the program's
    disable: str | None = None
    symbols: Sequence[str] = ()  # for an explanation: the names of its sizes that depend on data


@dataclass(slots=True)
class Program:
    inputs: Mapping[str, Array | Ref | AbstractInput]
    steps: Sequence[Step]
    fetch: Sequence[str] | None  # None for the last step's results
    device: str = "cpu"
    modes: Sequence[ModeSpec] = ()  # from the bottom of the stack
    keep: Sequence[str] = ()
    release: Sequence[str] = ()
    input_devices: Mapping[str, str] = field(default_factory=dict)  # the inputs that have a device of their own
    requires_grad: Collection[str] = ()  # the inputs that require a gradient
    disable: str | None = None
    symbols: Collection[str] = ()  # all that it names
    store: Mapping[str, str] = field(default_factory=dict)  # by result, the name to store it under
    # Programs with the same identity have the same steps, except for the values of the Python floats that pointwise ops
    # take as operands.
    identity: str | None = None

    def device_of(self, name: str) -> str:
        """Where an input goes, unless it is a leased tensor that has no device of its own."""
        return self.input_devices.get(name, self.device)

    @property
    def changes_modes(self) -> bool:
        """Whether it names a mode, or disables anything."""
        return bool(self.modes or self.disable) or bool([step for step in self.steps if step.modes or step.disable])


def blame_step(error: TensordError, program: Program) -> TensordError:
    """Blame the step that a tensor was written in, if the error is about an input that has no name."""
    if (error.input or "").startswith(UNNAMED_PREFIX):
        reads = [error.input in step.op.operands(step.args, str) for step in program.steps]
        error.with_fields(input=None, step=reads.index(True))
    return error
