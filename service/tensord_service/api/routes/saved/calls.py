"""Decode a call of a saved program into the program to run."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from tensord.spec.buffers import aligned_empty
from tensord.spec.dtypes import Array, DType, uint8
from tensord.spec.errors import InvalidArgumentError, TensordError, show
from tensord.spec.program import Program, Ref
from tensord.spec.sizes import Shape
from tensord_service.api.codecs import templates
from tensord_service.api.codecs.fields import get_field, require_known_fields
from tensord_service.api.codecs.programs import FIELDS, parse_program, read_program
from tensord_service.api.codecs.symbols import BoundSymbols, CallSymbols, blame_input
from tensord_service.api.codecs.templates import Template
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import RequestContext
from tensord_service.state.storage.conditions import Condition
from tensord_service.state.storage.entries import SavedProgram

_FIELDS = tuple([name for name in FIELDS if name != "steps"])
_PARSING_BYTES = 32  # the approximate memory that parsing takes for each byte of a source


def decode_saved_call(
    context: RequestContext, name: str, arrays: Mapping[str, Array], document: dict[str, Any], condition: Condition
) -> Program:
    """Return the saved program with the call's inputs. It is decoded once for each set of input types."""
    require_known_fields("a call of a saved program", document, _FIELDS)
    template = None
    while template is None:  # start again if the program is overwritten meanwhile
        saved, signature = context.engine.store.program(context.tenant, name)
        condition.require(name, saved, "program")
        call = _read_call(context, json.loads(signature)["inputs"], arrays, document)
        types = {input: _type_of(context, input, source) for input, source in call.inputs.items()}
        key = saved.version, *sorted(types.items())
        template = templates.find(context, key) or _read_source(context, saved, key, types)

    fetch, retained = call.fetch, {*call.keep, *call.store}
    if document.get("fetch") is None:
        fetch = [out for out in template.program.fetch or () if out not in retained]
    return template.with_call(call, fetch=fetch, device=document.get("device") or template.program.device)


def _read_call(
    context: RequestContext, declared: dict[str, Any], arrays: Mapping[str, Array], document: dict[str, Any]
) -> Program:
    """Read a call as a program without steps. It must have exactly the inputs that the saved program declares."""
    entries = get_field(document, "inputs", dict)
    if mismatched := {*entries, *arrays} ^ declared.keys():
        problem = "is missing" if min(mismatched) in declared else "is not one of the program's"
        detail = f"the input {show(min(mismatched))} {problem}; it takes {', '.join(list(declared)[:32]) or 'none'}"
        raise InvalidArgumentError(detail).with_fields(input=min(mismatched))
    typed = {
        name: entry if name in arrays else _with_dtype(entry, declared[name]["dtype"])
        for name, entry in entries.items()
    }
    return read_program(arrays, {**document, "inputs": typed}, BoundSymbols(partial(tensor_registry.type_of, context)))


def _with_dtype(entry: Any, dtype: str) -> Any:
    """Give the declared dtype to an input whose JSON names none."""
    if type(entry) is not dict:
        return {"dtype": dtype, "data": entry}
    if entry.keys() == {"complex"}:
        return {"dtype": dtype, "data": entry["complex"]}
    return {**entry, "dtype": dtype} if "data" in entry and entry.get("dtype") is None else entry


def _type_of(context: RequestContext, name: str, source: Any) -> tuple[DType, Shape]:
    try:
        tensor = tensor_registry.type_of(context, source.name) if isinstance(source, Ref) else source
    except TensordError as error:
        raise blame_input(error, name) from None
    return tensor.dtype, tensor.shape


def _read_source(
    context: RequestContext, saved: SavedProgram, key: Any, types: dict[str, tuple[DType, Shape]]
) -> Template | None:
    """Decode a saved program for these input types and cache it. Return None if it has been overwritten."""
    context.reserve_overhead(saved.size * _PARSING_BYTES)
    if (source := context.engine.store.source(context.tenant, saved)) is None:
        return None
    body = aligned_empty(saved.size, uint8).data
    body[:] = source.body
    symbols = CallSymbols(partial(tensor_registry.type_of, context), types)
    program = read_program(*parse_program(source.media, body), symbols)
    return templates.add(context, key, program, symbols, saved.size, types)
