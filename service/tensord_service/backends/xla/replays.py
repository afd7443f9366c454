"""A program that ran as computations alone can run again as those, without its steps or its graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tensord.spec.dtypes import Array
from tensord.spec.tensor import TensorType
from tensord_service.backends.xla import ir


class Launch(NamedTuple):
    """All that a computation needs but its inputs."""

    executable: Any
    scalars: Sequence[Array]
    results: Sequence[TensorType]
    checks: Sequence[tuple[Callable[..., None], int | None]]  # each judge, and its step
    scratch: int  # bytes
    step: int | None


class _Call(NamedTuple):
    launch: Launch
    reads: Sequence[int]  # slots; its results take the next ones
    frees: Sequence[int]


class Replay(NamedTuple):
    inputs: Mapping[str, int]  # each one's slot, which two share if they were one tensor
    calls: Sequence[_Call]
    outputs: Mapping[str, int]

    def matches(self, inputs: Mapping[str, ir.Value]) -> bool:
        first: dict[int, ir.Node] = {}
        return all(first.setdefault(slot, inputs[name].node) is inputs[name].node for name, slot in self.inputs.items())

    def run(
        self, inputs: Mapping[str, ir.Value], launch: Callable[[Launch, Sequence[Any]], list[ir.Value]]
    ) -> dict[str, ir.Value]:
        slots = {slot: inputs[name] for name, slot in self.inputs.items()}
        count = len(slots)
        for call in self.calls:
            slots.update(enumerate(launch(call.launch, [slots[slot].node.data for slot in call.reads]), count))  # type: ignore[attr-defined]
            count += len(call.launch.results)
            for slot in call.frees:
                del slots[slot]
        return {name: slots[slot] for name, slot in self.outputs.items()}


class Recording:
    """It knows leaves by their numbers, so that it holds no memory."""

    def __init__(self, inputs: Mapping[str, ir.Value]) -> None:
        self._slots: dict[int, int] = {}
        self._inputs = {name: self._slots.setdefault(x.node.number, len(self._slots)) for name, x in inputs.items()}
        self._calls: list[tuple[Launch, list[int]]] = []
        self.is_spoilt = False  # by a value that came to the host, or from it

    def add(self, launch: Launch, leaves: Sequence[ir.Leaf], results: Sequence[ir.Value]) -> None:
        self._calls.append((launch, self._slots_of(leaves)))
        for value in results:
            self._slots[value.node.number] = len(self._slots)

    def replay(self, outputs: Mapping[str, ir.Value]) -> Replay | None:
        wanted = self._slots_of([value.node for value in outputs.values()])
        if self.is_spoilt:
            return None
        calls, later = [], set(wanted)
        for launch, reads in reversed(self._calls):
            calls.append(_Call(launch, reads, sorted(set(reads) - later)))
            later.update(reads)
        return Replay(self._inputs, calls[::-1], dict(zip(outputs, wanted, strict=True)))

    def _slots_of(self, leaves: Sequence[ir.Node]) -> list[int]:
        slots = [self._slots.get(leaf.number, -1) for leaf in leaves]
        self.is_spoilt |= -1 in slots
        return slots


current: ContextVar[Recording | None] = ContextVar("the recording of a program on xla", default=None)


@contextmanager
def recording(inputs: Mapping[str, ir.Value]) -> Iterator[Recording]:
    token = current.set(own := Recording(inputs))
    try:
        yield own
    finally:
        current.reset(token)
