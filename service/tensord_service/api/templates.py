"""Programs that come again with other data are read once."""

import dataclasses
import hashlib
import secrets
from collections.abc import Collection, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tensord.spec import wire
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import NotFoundError
from tensord.spec.program import Program, Ref
from tensord.spec.sizes import Shape
from tensord.spec.wire import safetensors
from tensord_service.api.programs import parse_program, read_program
from tensord_service.api.symbols import Bound
from tensord_service.engine import holdings
from tensord_service.engine.context import RequestContext

_STEP_BYTES, _TEXT_WEIGHT = 512, 8  # roughly, what a step takes once it is read, and each byte of its text


class Template(NamedTuple):
    """`program` has a stand-in for each input that varies. It holds while the `consulted` refs keep their types."""

    program: Program
    consulted: Mapping[str, tuple[DType, Shape]]
    contents: safetensors.Contents | None

    def filled(self, sources: Mapping[str, Any], **fields: Any) -> Program:
        return dataclasses.replace(self.program, inputs={**self.program.inputs, **sources}, **fields)


def find(context: RequestContext, key: Hashable) -> Template | None:
    template: Template | None = context.engine.templates.get((context.owner, key))
    try:
        for ref, expected in template.consulted.items() if template else ():
            if ((now := holdings.type_of(context, ref)).dtype, now.shape) != expected:
                return None
    except NotFoundError:  # reading the program again tells which input has it
        return None
    return template


def add(
    context: RequestContext,
    key: Hashable,
    program: Program,
    symbols: Bound,
    varying: Collection[str],
    text_size: int,
    contents: safetensors.Contents | None = None,
) -> Template:
    inputs = {**program.inputs, **dict.fromkeys(varying, Ref(""))}
    template = Template(
        dataclasses.replace(program, inputs=inputs, identity=secrets.token_hex(16)), symbols.consulted, contents
    )
    size = (len(program.steps) + len(inputs) + 1) * _STEP_BYTES + text_size * _TEXT_WEIGHT
    context.engine.templates.put((context.owner, key), template, size)
    return template


def reused(context: RequestContext, media: str, body: memoryview) -> Program:
    """The program of a body. It is known by its text, which in safetensors is the header."""
    text = safetensors.header_of(body) if media == wire.SAFETENSORS else body
    key = media, hashlib.sha256(text).digest(), len(body)
    if template := find(context, key):
        return template.filled(template.contents.tensors(body) if template.contents else {})
    arrays: dict[str, Array]
    if media == wire.SAFETENSORS:
        contents, document = safetensors.read_contents(body)
        arrays = contents.tensors(body)
    else:
        contents, (arrays, document) = None, parse_program(media, body)
    symbols = Bound(partial(holdings.type_of, context))
    program = read_program(arrays, document, symbols)
    return add(context, key, program, symbols, arrays, len(text), contents).filled(arrays)
