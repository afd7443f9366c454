"""One request's worth of recorded work: as a program on the way out, and as settled values on the way back."""

from collections.abc import Sequence
from typing import Any

from tensord._client import calls
from tensord._lazy.graph import SMALL_BYTES, Node, Value, ancestry
from tensord._lazy.leasing import Keeper
from tensord.spec.dtypes import Array
from tensord.spec.errors import TensordError
from tensord.spec.wire import safetensors


class Plan:
    """Makes `held` resident, and brings `read` here. What depends on a failure fails at once, and is left out."""

    def __init__(self, held: Sequence[Value], read: Value | None) -> None:
        wanted = [*held, *([] if read is None else [read])]
        self.steps = ancestry(wanted)
        if _spread_failures(self.steps, wanted):
            self.steps = ancestry(wanted)
        self.wanted = {value.name: value for value in wanted if value.error is None}
        self.keep: dict[str, Value] = {}
        self.fetch: dict[str, Value] = {} if read is None or read.error else {read.name: read}
        for value in held:
            if value.error is None and value.lease is None:
                if not value.is_scalar:
                    self.keep[value.name] = value
                elif value.local is None:
                    self.fetch[value.name] = value
        read_by_steps = [operand for _, operands in self.steps for operand in operands]
        needed = (*read_by_steps, *self.keep.values(), *self.fetch.values())
        self.inputs = {value.name: value for value in needed if value.node is None}
        self.uploads = [value for value in self.inputs.values() if value.lease is None]
        self.upload_bytes = sum([value.nbytes for value in self.uploads])

    @property
    def is_empty(self) -> bool:
        return not (self.keep or self.fetch)

    def encode(self, release: list[str]) -> calls.Request:
        arrays, inputs = {}, {}
        for name, value in self.inputs.items():
            if value.lease is not None:
                inputs[name] = {"ref": value.lease.ref}
            else:
                assert value.local is not None
                arrays[name] = value.local
                if value.device != "cpu":
                    inputs[name] = {"device": value.device}
        steps = [
            {"op": node.op.name, "args": _given(node), "out": node.out if len(node.out) == 1 else self._out(node)}
            for node, _ in self.steps
        ]
        program = {"inputs": inputs, "steps": steps, "fetch": [*self.fetch], "keep": [*self.keep], "release": release}
        return calls.Request("/v1/run", safetensors.encode(arrays, calls.to_json(program)))

    def _out(self, node: Node) -> list[str]:
        """Another thread's request, or an interrupted one, may have made some results. Their names are taken."""
        return [f"{name}_" if name in self.inputs else name for name in node.out]

    def settle(self, outputs: dict[str, Array], kept: dict[str, Any], keeper: Keeper) -> None:
        for name, entry in kept.items():
            value = self.keep[name]
            value.shape, value.lease = tuple(entry["shape"]), keeper.lease(entry["ref"], entry["expires_in"])
            if value.nbytes > SMALL_BYTES:
                value.local = None
            value.settle()
        for name, array in outputs.items():
            if array.nbytes <= SMALL_BYTES:
                value, local = self.fetch[name], array.copy()  # so that it does not hold the whole reply
                local.flags.writeable = False
                value.local = local
                value.settle()

    def blame(self, error: TensordError) -> bool:
        """Mark the step that the service says has failed, if it names one."""
        if error.step is None or not 0 <= error.step < len(self.steps):
            return False
        self.steps[error.step][0].fail(error)
        return True

    def first_half(self) -> list[Value]:
        """What the first half of the steps must leave behind for the rest."""
        later = self.steps[len(self.steps) // 2 :]
        needed = (*[operand for _, operands in later for operand in operands], *self.wanted.values())
        return [value for value in needed if value.node and value.node.number < later[0][0].number]


def _given(node: Node) -> dict[str, Any]:
    defaults = node.op.defaults
    if not defaults:
        return node.arguments
    return {name: value for name, value in node.arguments.items() if value is not defaults.get(name, node)}


def _failure(value: Value) -> TensordError | None:
    return value.error if value.node is None else value.node.error


def _spread_failures(steps: list[tuple[Node, list[Value]]], wanted: list[Value]) -> bool:
    for node, operands in steps:
        for operand in operands:
            if node.error is None:
                node.error = _failure(operand)
    failed = [value for value in wanted if value.node and value.node.error]
    for value in failed:
        value.settle(_failure(value))
    return bool(failed)
