"""The program that leads to some values, placeholders and all. Sending it settles nothing, so it can be sent again."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensord._http import calls
from tensord._lazy.batches import Plan
from tensord._lazy.graph import Value
from tensord._lazy.placeholders import Placeholder
from tensord._lazy.scopes import Scope
from tensord._lazy.session import raise_failure
from tensord.spec import missing
from tensord.spec.dtypes import NAMES, Array
from tensord.spec.errors import InvalidArgumentError, TensordError
from tensord.spec.wire import safetensors


class TracedProgram(Plan):
    _renumbers = False  # its callers know the values by their own names

    def __init__(self, results: Sequence[Value]) -> None:
        super().__init__(results, None)
        raise_failure(results)
        self.session = results[0].device.session
        self.fetch, self.keep = {value.name: value for value in results}, {}
        self.inputs |= {value.name: value for value in results if value.node is None}
        self.text.names |= {name: name for name in self.inputs}
        self.placeholders: dict[str, Placeholder] = {}
        for value in (*results, *[operand for node in self.steps for operand in node.operands]):
            if isinstance(value, Placeholder) and self.placeholders.setdefault(value.name, value) is not value:
                raise InvalidArgumentError(f"two placeholders have the name {value.name}")

    def program(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """What is to be uploaded, and the rest. A placeholder is in neither."""
        arrays, inputs = self._described_inputs()
        return arrays, {"inputs": inputs, "steps": json.loads(self.text.in_full()), "fetch": [*self.fetch]}

    def explain(self) -> dict[str, Any]:
        """No data is sent."""
        arrays, program = self.program()
        for name, array in arrays.items():
            described = {"dtype": NAMES[array.dtype], "shape": array.shape, "masked": missing.is_masked(array)}
            program["inputs"][name] = {**described, "device": self.inputs[name].device}
        program["inputs"].update({name: value.entry for name, value in self.placeholders.items()})
        for step, node in zip(program["steps"], self.steps, strict=True):
            step.update({"symbols": node.symbols} if node.symbols else {})
        self.session.check_process()
        with self.locating():
            document = self.session.connection.send_json("/v1/explain", program)
        for step, node in zip(document["steps"], self.steps, strict=True):
            step["source"] = f"{node.code.co_filename}:{node.line}"
        return document

    def run(self, given: Mapping[str, Array], device: str = "cpu", scope: Scope | None = None) -> dict[str, Array]:
        """The text is the same each time, so the service reads it only once."""
        arrays, program = self._program
        stack = {"modes": calls.mode_stack((), scope), "disable": scope.disable} if scope else {}
        text = f"{calls.to_json({'device': device, **stack})[:-1]},{program[1:]}"
        self.session.check_process()
        request = calls.Request("/v1/run?reuse=true", safetensors.encode({**arrays, **given}, text))
        return calls.decode_reply(self.session.connection.send(request), scope).outputs

    @functools.cached_property
    def _program(self) -> tuple[dict[str, Array], str]:
        arrays, program = self.program()
        program["inputs"] |= {name: {"device": "cpu"} for name in arrays if name not in program["inputs"]}
        for name, value in self.placeholders.items():
            program["inputs"][name] = {field: value.entry[field] for field in ("shape", "device")}
        return arrays, calls.to_json(program)

    @contextlib.contextmanager
    def locating(self) -> Iterator[None]:
        """Say where the step of an error was recorded."""
        try:
            yield
        except TensordError as error:
            if error.step is None or error.step >= len(self.steps):
                raise
            raise self.steps[error.step].located(error) from None
