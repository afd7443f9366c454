"""`Program`, into which every request that computes is decoded: inputs, steps, and what to do with the results."""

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
# This starts the generated name of a tensor that is written inline in a step. A caller's names are always printable.
UNNAMED_PREFIX = "\0"
# In `release`, this prefix and an Idempotency-Key stand for all that the request with that key has kept or will keep.
KEPT_BY_PREFIX = "key:"
DISABLE_OPTIONS = ("subclasses", "all")


def template_id(text: str) -> str:
    """Return the id under which a service caches the steps that have this JSON text."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


class Ref(NamedTuple):
    """A reference to a tensor that the service holds. A request to explain may give it a symbolic `shape`."""

    name: str
    shape: Shape | None = None


class AbstractInput(NamedTuple):
    """An input that has a layout and a dtype but no data, as in a request to explain a program."""

    layout: Layout
    dtype: DType
    is_masked: bool

    @property
    def shape(self) -> Shape:
        return self.layout.shape


class ModeSpec(NamedTuple):
    """A mode and its settings, as a request specifies them. Its report is returned under `id`, if it has one."""

    name: str
    settings: Mapping[str, Any] = {}
    id: str | None = None


@dataclass(slots=True)
class Step:
    """One call of an op. In `args`, a tensor appears as the name of an input or of an earlier result."""

    op: Op
    args: Mapping[str, Any]
    out: Sequence[str] | None  # the names of the results; None for the op's default names
    modes: Sequence[ModeSpec] = ()  # pushed on top of the program's modes
    disable: str | None = None
    symbols: Sequence[str] = ()  # for explain: the names of the result sizes that depend on data


@dataclass(slots=True)
class Program:
    """Steps to run on named inputs. Results may be fetched in the reply, kept under a lease, or stored by name."""

    inputs: Mapping[str, Array | Ref | AbstractInput]
    steps: Sequence[Step]
    fetch: Sequence[str] | None  # None for the last step's results
    device: str = "cpu"
    modes: Sequence[ModeSpec] = ()  # from the bottom of the stack
    keep: Sequence[str] = ()
    release: Sequence[str] = ()
    input_devices: Mapping[str, str] = field(default_factory=dict)  # for the inputs that name a device
    requires_grad: Collection[str] = ()  # the names of the inputs that require a gradient
    disable: str | None = None
    symbols: Collection[str] = ()  # the names of all symbolic sizes in the program
    store: Mapping[str, str] = field(default_factory=dict)  # from a result's name to the name to store it under
    # Programs with the same identity have the same steps, except for the values of the Python floats that pointwise ops
    # take as operands.
    identity: str | None = None

    def device_of(self, name: str) -> str:
        """Return the device of an input. A leased tensor that names no device ignores this, and stays where it is."""
        return self.input_devices.get(name, self.device)

    @property
    def changes_modes(self) -> bool:
        """Whether the program or any of its steps pushes a mode, or disables modes or tensor subclasses."""
        return bool(self.modes or self.disable) or bool([step for step in self.steps if step.modes or step.disable])


def is_unnamed(name: str) -> bool:
    """Return whether this is the generated name of a tensor that is written inside a step."""
    return name.startswith(UNNAMED_PREFIX)


def blame_step(error: TensordError, program: Program) -> TensordError:
    """If the error is about a tensor that is written inline in a step, attribute it to that step."""
    if is_unnamed(error.input or ""):
        reads = [error.input in step.op.operands(step.args, str) for step in program.steps]
        error.with_fields(input=None, step=reads.index(True))
    return error
