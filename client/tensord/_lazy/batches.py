"""One request's worth of recorded work: as a program on the way out, and as settled values on the way back."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensord._http import calls
from tensord._lazy.graph import SMALL_BYTES, Node, Value, ancestry
from tensord._lazy.leases import Keeper
from tensord._lazy.steps import StepsText
from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import TensordError
from tensord.spec.wire import safetensors

# The field of a program that carries its steps: in full, in full to be remembered, or by reference.
StepsField: TypeAlias = Literal["steps", "template", "template_id"]


class Storing(NamedTuple):
    """Distinct values to store under names, all or none, and the service's entries for them once they are."""

    values: Mapping[str, Value]
    entries: list[dict[str, Any]]


class Plan:
    """Makes `held` resident, brings `read` here, runs `watched`, and stores. What a failure reaches is left out.

    `steps` are those of the request. `fresh` lacks those that only run again for a gradient's sake.
    """

    _renumbers = True

    def __init__(
        self, held: Sequence[Value], read: Value | None, watched: Sequence[Node] = (), storing: Storing | None = None
    ) -> None:
        stored = list(storing.values.values()) if storing else []
        wanted = [*held, *([] if read is None else [read]), *stored]
        self._gather(wanted, watched)
        if any(node.error for node in self.steps) or any(value.error for value in self._sources):
            _spread_failures(self.steps, wanted)
            self._gather(wanted, watched)
        self._storing = None if stored and any(value.error for value in stored) else storing
        self.wanted = {value.name: value for value in wanted if value.error is None}
        self.keep: dict[str, Value] = {}
        self.fetch: dict[str, Value] = {} if read is None or read.error else {read.name: read}
        for value in held:
            if value.error is None and value.lease is None:
                if not value.is_client_only:
                    self.keep[value.name] = value
                elif value.local is None:
                    self.fetch[value.name] = value
        needed = (*self._sources, *self.keep.values(), *self.fetch.values(), *(stored if self._storing else ()))
        self.inputs = {value.name: value for value in needed if value.node is None}
        for node in self.steps if self.steps is not self.fresh else ():
            for name in [name for again in node.replay for name in again.out]:
                self.inputs.pop(name, None)
        self.uploads = [value for value in self.inputs.values() if value.lease is None]
        self.upload_bytes = sum([value.upload_bytes for value in self.uploads])
        self.text = StepsText(self.steps, self.inputs, renumber=self._renumbers)

    def _gather(self, wanted: list[Value], watched: Sequence[Node]) -> None:
        self._watched = [node for node in watched if node.is_watched]
        last = [*[value.node for value in wanted], *self._watched]
        self.steps = self.fresh = ancestry(last)
        if [node for node in self.fresh if node.replay]:
            self.steps = ancestry(last, replaying=True)
        self._scoped = [(position, node) for position, node in enumerate(self.steps) if node.scope is not None]
        self._sources = [operand for node in self.steps for operand in node.operands if operand.node is None]

    @property
    def is_empty(self) -> bool:
        return not (self.keep or self.fetch or self._watched or self._storing)

    @property
    def may_refer(self) -> bool:
        """Whether its steps may go by reference. A service that has lost them needs the whole request again.

        That must not repeat a large upload, a store whose reply was lost, or the steps of a report that was.
        """
        return self.upload_bytes <= SMALL_BYTES and not (self._storing or self._watched)

    def encode(self, release: list[str], field: StepsField) -> calls.Request:
        steps, names = self.text, self.text.names
        arrays, inputs = self._described_inputs()
        fetch, keep = [names[name] for name in self.fetch], [names[name] for name in self.keep]
        program: dict[str, Any] = {"inputs": inputs, "fetch": fetch, "keep": keep, "release": release}
        if self._storing:
            program["store"] = {names[value.name]: name for name, value in self._storing.values.items()}
        if field == "steps":
            text = f'{calls.to_json(program)[:-1]},"steps":{steps.in_full()}}}'
        else:
            program[field] = steps.template if field == "template" else steps.template_id
            program["scalars"] = steps.scalars or None
            text = calls.to_json(program)
        headers = (calls.idempotency_header(),) if self.keep or self._storing else ()
        return calls.Request("/v1/run", safetensors.encode(arrays, text), headers=headers)

    def _described_inputs(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """What is to be uploaded, and the program's `inputs`. A placeholder is in neither."""
        arrays, inputs = {}, {}
        for value in self.inputs.values():
            name = self.text.names[value.name]
            if value.lease is not None:
                inputs[name] = {"ref": value.lease.ref}
            elif value.local is not None:
                arrays[name] = value.local
                if value.device != "cpu":
                    inputs[name] = {"device": value.device}
        return arrays, inputs

    def settle(self, outputs: dict[str, Array], rest: dict[str, Any], keeper: Keeper) -> dict[str, Array]:
        """Take in the reply. Gives what was fetched, by the names of its values."""
        names, kept, lost = self.text.names, rest.get("kept", {}), rest.get("lost", ())
        fetched = {name: outputs[names[name]] for name in self.fetch if names[name] not in lost}
        for name, value in self.keep.items():
            entry = kept[names[name]]
            value.shape, value.lease = tuple(entry["shape"]), keeper.lease(entry["ref"], entry["expires_in"])
            if value.nbytes > SMALL_BYTES:
                value.local = None
            value.settle()
        for name, array in fetched.items():
            if array.nbytes <= SMALL_BYTES:
                value, local = self.fetch[name], missing.rearrange(np.copy, array)  # the array holds the whole reply
                local.flags.writeable = False
                value.local = local
                value.settle()
        if self._storing:
            self._storing.entries.extend(rest["stored"].values())
        if reports := rest.get("reports"):
            self._add_sources(reports)
        for _, node in self._scoped:
            if reports and node.scope is not None:
                node.scope.collect_reports(reports)
            node.silence()
        return fetched

    def input_of(self, error: TensordError) -> Value | None:
        """The input that the service says has failed, if it names one."""
        return next((value for name, value in self.inputs.items() if self.text.names[name] == error.input), None)

    def _add_sources(self, report: Any) -> None:
        """Beside each `step` in a report, say where the caller recorded it."""
        if type(report) is dict and type(step := report.get("step")) is int and 0 <= step < len(self.steps):
            node = self.steps[step]
            report.setdefault("source", f"{node.code.co_filename}:{node.line}")
        elif type(report) in (dict, list):
            for item in report.values() if type(report) is dict else report:
                self._add_sources(item)

    def blame(self, error: TensordError) -> bool:
        """Mark the step that the service says has failed, if it names one, or all those of a mode that it refuses."""
        refused = [node for _, node in self._scoped if error.mode and node.scope and node.scope.names(error.mode)]
        if refused:
            refused[0].fail(error)
            for node in refused:
                node.error = refused[0].error
            return True
        if error.step is None or not 0 <= error.step < len(self.steps):
            return False
        self.steps[error.step].fail(error)
        return True

    def first_half(self) -> tuple[list[Value], list[Node]]:
        """What the first half of the steps must leave behind for the rest, and which of them modes wait for."""
        later = self.fresh[len(self.fresh) // 2 :]
        edge = later[0].number
        needed = (*[operand for node in later for operand in node.operands], *self.wanted.values())
        early = [node for node in self._watched if node.number < edge]
        return [value for value in needed if value.node and value.node.number < edge], early


def _failure(value: Value) -> TensordError | None:
    return value.error if value.node is None else value.node.error


def _spread_failures(steps: list[Node], wanted: list[Value]) -> None:
    for node in steps:
        for operand in node.operands:
            if node.error is None:
                node.error = _failure(operand)
        for again in node.replay:
            node.error = node.error or again.error
        if node.error is not None:
            node.silence()
    for value in [value for value in wanted if value.node and value.node.error]:
        value.settle(_failure(value))
