"""From a call of a saved program to the program that runs."""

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
from tensord_service.api.codecs.programs import FIELDS, field, only_fields, parse_program, read_program
from tensord_service.api.codecs.symbols import BoundSymbols, CallSymbols, about_input
from tensord_service.api.codecs.templates import Template
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import RequestContext
from tensord_service.state.storage.entries import Condition, SavedProgram

_FIELDS = tuple([name for name in FIELDS if name != "steps"])
_PARSED = 32  # roughly, the bytes that parsing takes for each of a source


def called(
    context: RequestContext, name: str, arrays: Mapping[str, Array], document: dict[str, Any], condition: Condition
) -> Program:
    only_fields("a call of a saved program", document, _FIELDS)
    template = None
    while template is None:  # until the name holds still
        saved, signature = context.engine.store.program(context.tenant, name)
        condition.require(name, saved, "program")
        call = _read_call(context, json.loads(signature)["inputs"], arrays, document)
        types = {given: _type_of(context, given, source) for given, source in call.inputs.items()}
        key = saved.version, *sorted(types.items())
        template = templates.find(context, key) or _read_source(context, saved, key, types)

    fetch, leaving = call.fetch, {*call.keep, *call.store}
    if document.get("fetch") is None:
        fetch = [out for out in template.program.fetch or () if out not in leaving]
    return template.called(call, fetch=fetch, device=document.get("device") or template.program.device)


def _read_call(
    context: RequestContext, declared: dict[str, Any], arrays: Mapping[str, Array], document: dict[str, Any]
) -> Program:
    given = field(document, "inputs", dict)
    if odd := {*given, *arrays} ^ declared.keys():
        problem = "is missing" if min(odd) in declared else "is not one of the program's"
        detail = f"the input {show(min(odd))} {problem}; it takes {', '.join(list(declared)[:32]) or 'none'}"
        raise InvalidArgumentError(detail).with_fields(input=min(odd))
    typed = {name: entry if name in arrays else _typed(entry, declared[name]["dtype"]) for name, entry in given.items()}
    return read_program(arrays, {**document, "inputs": typed}, BoundSymbols(partial(tensor_registry.type_of, context)))


def _typed(entry: Any, dtype: str) -> Any:
    """Data that names no dtype has the program's."""
    if type(entry) is not dict:
        return {"dtype": dtype, "data": entry}
    if entry.keys() == {"complex"}:
        return {"dtype": dtype, "data": entry["complex"]}
    return {**entry, "dtype": dtype} if "data" in entry and entry.get("dtype") is None else entry


def _type_of(context: RequestContext, name: str, source: Any) -> tuple[DType, Shape]:
    try:
        found = tensor_registry.type_of(context, source.name) if isinstance(source, Ref) else source
    except TensordError as error:
        raise about_input(error, name) from None
    return found.dtype, found.shape


def _read_source(
    context: RequestContext, saved: SavedProgram, key: Any, types: dict[str, tuple[DType, Shape]]
) -> Template | None:
    context.reserve_overhead(saved.size * _PARSED)
    if (source := context.engine.store.source(context.tenant, saved)) is None:
        return None
    body = aligned_empty(saved.size, uint8).data
    body[:] = source.body
    symbols = CallSymbols(partial(tensor_registry.type_of, context), types)
    program = read_program(*parse_program(source.media, body), symbols)
    return templates.add(context, key, program, symbols, saved.size, types)
