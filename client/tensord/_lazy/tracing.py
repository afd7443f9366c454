"""Traced programs, which back `td.explain`, saved programs and `torch.compile`."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensord._http import calls
from tensord._lazy.batches import Batch
from tensord._lazy.graph import Value, raise_first_error
from tensord._lazy.placeholders import Placeholder
from tensord._lazy.scopes import Scope
from tensord._lazy.session import Session
from tensord.spec import missing
from tensord.spec.dtypes import NAMES, Array
from tensord.spec.errors import InvalidArgumentError, TensordError
from tensord.spec.wire import safetensors


class TracedProgram(Batch):
    """The steps that lead to some results, including steps on placeholders.

    Unlike a plain `Batch`, sending it does not update its values, so it can run many times.
    """

    _renumbers_values = False  # Its callers look values up by their original names.

    def __init__(self, results: Sequence[Value]) -> None:
        super().__init__(results, None)
        raise_first_error(results)
        self.session: Session = results[0].device.session
        self.fetch, self.keep = {value.name: value for value in results}, {}
        self.inputs |= {value.name: value for value in results if value.node is None}
        self.encoded.names |= {name: name for name in self.inputs}
        self.placeholders: dict[str, Placeholder] = {}
        for value in (*results, *[operand for node in self.steps for operand in node.operands]):
            if isinstance(value, Placeholder) and self.placeholders.setdefault(value.name, value) is not value:
                raise InvalidArgumentError(f"two placeholders have the name {value.name}")

    def program(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """Return the arrays to upload, and the program as JSON. Neither includes the placeholders."""
        arrays, inputs = self._encode_inputs()
        return arrays, {"inputs": inputs, "steps": json.loads(self.encoded.in_full()), "fetch": [*self.fetch]}

    def explain(self) -> dict[str, Any]:
        """Return the service's explanation of the program, without sending any data."""
        arrays, program = self.program()
        for name, array in arrays.items():
            entry = {"dtype": NAMES[array.dtype], "shape": array.shape, "masked": missing.is_masked(array)}
            program["inputs"][name] = {**entry, "device": self.inputs[name].device}
        program["inputs"].update({name: value.entry for name, value in self.placeholders.items()})
        for step, node in zip(program["steps"], self.steps, strict=True):
            if node.symbols:
                step["symbols"] = node.symbols

        self.session.check_process()
        with self.annotate_errors():
            document = self.session.connection.send_json("/v1/explain", program)
        for step, node in zip(document["steps"], self.steps, strict=True):
            step["source"] = f"{node.code.co_filename}:{node.line}"
        return document

    def run(self, inputs: Mapping[str, Array], device: str = "cpu", scope: Scope | None = None) -> dict[str, Array]:
        """Run the program with an array for each placeholder. Its JSON never changes, so the service parses it once."""
        arrays, program = self._program
        scope_fields = {"modes": calls.mode_stack((), scope), "disable": scope.disable} if scope else {}
        text = f"{calls.to_json({'device': device, **scope_fields})[:-1]},{program[1:]}"
        self.session.check_process()
        request = calls.Request("/v1/run?reuse=true", safetensors.encode({**arrays, **inputs}, text))
        return calls.decode_reply(self.session.connection.send(request), scope).outputs

    @functools.cached_property
    def _program(self) -> tuple[dict[str, Array], str]:
        arrays, program = self.program()
        program["inputs"] |= {name: {"device": "cpu"} for name in arrays if name not in program["inputs"]}
        for name, value in self.placeholders.items():
            program["inputs"][name] = {field: value.entry[field] for field in ("shape", "device")}
        return arrays, calls.to_json(program)

    @contextlib.contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Add the line where the failed step was recorded to an error that is raised in this block."""
        try:
            yield
        except TensordError as error:
            if error.step is None or error.step >= len(self.steps):
                raise
            raise self.steps[error.step].annotate_error(error) from None
