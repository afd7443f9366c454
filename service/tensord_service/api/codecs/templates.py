"""Templates: programs that are read once, and then run again with other inputs.

A caller names one by `template_id`, by sending the same text with `?reuse=true`, or by calling a saved program.
"""

import dataclasses
import hashlib
import secrets
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensord.spec import missing, wire
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import InvalidArgumentError, NotFoundError, UnknownTemplateError, error_prefix, show
from tensord.spec.ops.parameters import as_scalar
from tensord.spec.program import Program, Ref, Step, template_id
from tensord.spec.promotion import SCALAR_DTYPES
from tensord.spec.sizes import Shape
from tensord.spec.wire import json_text, safetensors
from tensord.spec.wire.json_decoder import read_tensor
from tensord_service.api.codecs.fields import get_field, require_known_fields
from tensord_service.api.codecs.programs import FIELDS, parse_program, read_program, require_no_query
from tensord_service.api.codecs.symbols import BoundSymbols
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import RequestContext

_STEP_BYTES, _TEXT_WEIGHT = 512, 8  # the approximate memory of a decoded step, and for each byte of its text
_STEPS_FIELDS = ("steps", "template", "template_id")
_FIELDS = (*FIELDS, "template", "template_id", "scalars")


class Template:
    """A decoded program with a placeholder for each input that varies.

    It is valid while the `consulted` refs keep their dtypes and shapes. `contents` locates the tensors in a safetensors
    body that has the same header.
    """

    def __init__(
        self, program: Program, consulted: Mapping[str, tuple[DType, Shape]], contents: safetensors.Contents | None
    ) -> None:
        self.program, self.consulted, self.contents = program, consulted, contents
        self._floats = [
            (position, name)
            for position, step in enumerate(program.steps)
            for name in step.op.pointwise_operands
            if type(step.args[name]) is float
        ]
        self._defaults = np.array([program.steps[position].args[name] for position, name in self._floats])
        self._latest = self._defaults, program.steps  # one tuple, so that threads replace both at once

    def with_inputs(self, sources: Mapping[str, Any]) -> Program:
        """Return the program with these inputs in place of its placeholders."""
        return dataclasses.replace(self.program, inputs={**self.program.inputs, **sources})

    def with_call(self, call: Program, **fields: Any) -> Program:
        """Combine the template's steps with the inputs and the other fields of `call`, a program that has no steps."""
        program = self.program
        merged: dict[str, Any] = {
            "inputs": {**program.inputs, **call.inputs},
            "steps": program.steps,
            "modes": [*program.modes, *call.modes],
            "input_devices": {**program.input_devices, **call.input_devices},
            "requires_grad": list(dict.fromkeys([*program.requires_grad, *call.requires_grad])),
            "disable": call.disable or program.disable,
            "symbols": program.symbols,
            "identity": program.identity,
        }
        return dataclasses.replace(call, **merged | fields)

    def with_scalars(self, values: list[Any] | None) -> Sequence[Step]:
        """Return the steps, with these numbers in place of the floats that pointwise ops take as operands."""
        with error_prefix("scalars"):
            scalars = self._defaults if values is None else read_tensor({"dtype": "float64", "data": values})
            if scalars.shape != self._defaults.shape or missing.is_masked(scalars):
                raise InvalidArgumentError(f"the steps take a list of {len(self._floats)} numbers, not {show(values)}")

        previous, steps = self._latest
        if scalars.tobytes() != previous.tobytes():  # by their bits, which tell -0.0 from 0.0
            steps = list(steps)
            for index in np.flatnonzero(scalars.view(np.int64) != previous.view(np.int64)).tolist():
                position, name = self._floats[index]
                step = steps[position]
                arguments = {**step.args, name: scalars.item(index)}
                steps[position] = Step(step.op, arguments, step.out, step.modes, step.disable, step.symbols)
            self._latest = scalars, steps
        return steps


def find(context: RequestContext, key: Hashable) -> Template | None:
    """Return the tenant's cached template, unless there is none or a ref that it depends on has changed its type."""
    template: Template | None = context.engine.templates.get((context.tenant, key))
    if template is None:
        return None
    try:
        for ref, expected in template.consulted.items():
            if ((tensor := tensor_registry.type_of(context, ref)).dtype, tensor.shape) != expected:
                return None
    except NotFoundError:  # decoding the program again raises an error that names the input
        return None
    return template


def add(
    context: RequestContext,
    key: Hashable,
    program: Program,
    symbols: BoundSymbols,
    text_size: int,
    varying: Collection[str] = (),
    contents: safetensors.Contents | None = None,
) -> Template:
    """Cache a program as a template, with placeholders for the `varying` inputs."""
    inputs = {**program.inputs, **dict.fromkeys(varying, Ref(""))}
    identity = program.identity or secrets.token_hex(16)
    template = Template(dataclasses.replace(program, inputs=inputs, identity=identity), symbols.consulted, contents)
    size = (len(program.steps) + len(inputs) + 1) * _STEP_BYTES + text_size * _TEXT_WEIGHT
    context.engine.templates.put((context.tenant, key), template, size)
    return template


def decode_program(context: RequestContext, query: bytes, media: str, body: memoryview) -> Program:
    """Decode the program of `POST /v1/run`, which has its own steps or names a template."""
    if query == b"reuse=true":
        return _decode_reused(context, media, body)
    require_no_query(query.replace(b"reuse=false", b""))
    arrays, document = parse_program(media, body)
    require_known_fields("a program", document, _FIELDS)
    if len(step_fields := [name for name in _STEPS_FIELDS if document.get(name) is not None]) > 1:
        raise InvalidArgumentError(f"a program has {step_fields[0]} or {step_fields[1]}, and not both")

    rest = {name: value for name, value in document.items() if name in FIELDS}
    symbols = BoundSymbols(partial(tensor_registry.type_of, context))
    scalars = None if document.get("scalars") is None else get_field(document, "scalars", list)
    if step_fields in ([], ["steps"]):
        if scalars is not None:
            raise InvalidArgumentError("scalars belongs beside template or template_id")
        return read_program(arrays, rest, symbols)

    template = _find_or_decode(context, get_field(document, step_fields[0], str), is_id=step_fields == ["template_id"])
    for name, entry in get_field(document, "inputs", dict).items():
        if type(as_scalar(entry)) in SCALAR_DTYPES:  # it would have to be inlined in the steps, which are fixed
            detail = f"the input {show(name)} is a bare number; beside a template, use scalars or give it a dtype"
            raise InvalidArgumentError(detail).with_fields(input=name)
    return template.with_call(read_program(arrays, rest, symbols), steps=template.with_scalars(scalars))


def _find_or_decode(context: RequestContext, text: str, *, is_id: bool) -> Template:
    """Find the template with this id, or with this text of its steps, which is decoded if it is new.

    An id is a hash of that text, so it can never stand for other steps.
    """
    identity = text if is_id else template_id(text)
    if template := find(context, identity):
        return template
    if is_id:
        raise UnknownTemplateError(f"there is no template {show(text)} now; send its steps again, under template")
    with error_prefix("template"):
        steps = json_text.parse(text.encode(errors="surrogatepass"))
    symbols = BoundSymbols(partial(tensor_registry.type_of, context))
    program = dataclasses.replace(read_program({}, {"steps": steps}, symbols), identity=identity)
    return add(context, identity, program, symbols, len(text))


def _decode_reused(context: RequestContext, media: str, body: memoryview) -> Program:
    """Decode a body for `?reuse=true`. Its template is cached by its text, which in safetensors is the header."""
    text = safetensors.header_of(body) if media == wire.SAFETENSORS else body
    key = media, hashlib.sha256(text).digest(), len(body)
    if template := find(context, key):
        return template.with_inputs(template.contents.tensors(body) if template.contents else {})
    arrays: dict[str, Array]
    if media == wire.SAFETENSORS:
        contents, document = safetensors.read_contents(body)
        arrays = contents.tensors(body)
    else:
        contents, (arrays, document) = None, parse_program(media, body)
    symbols = BoundSymbols(partial(tensor_registry.type_of, context))
    program = read_program(arrays, document, symbols)
    return add(context, key, program, symbols, len(text), arrays, contents).with_inputs(arrays)
