"""From a request for one op, in any format, to a program of one step."""

from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from tensord.spec import wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, naming, show
from tensord.spec.ops.definition import Op
from tensord.spec.program import Program, Step
from tensord.spec.tables.cells import Layout, read_cells
from tensord.spec.tables.table import Table, make_table, split_names
from tensord.spec.wire import json_text, npy, safetensors
from tensord.spec.wire.json_reading import read_tensor
from tensord_service.api.arguments import QueryText, checked_settings

MAX_TABLE_CELLS = 1 << 25


class Call(NamedTuple):
    program: Program
    table: Table | None


def decode_call(op: Op, query: bytes, media: str, body: memoryview) -> Call:
    modes, options = _read_query(query)
    device = options.pop("device", "cpu")
    arrays: dict[str, Array] = {}
    given: dict[str, Any] = {}
    table = None
    if media == wire.JSON:
        given = json_text.parse_object(body)
    elif media == wire.SAFETENSORS:
        arrays, given = safetensors.decode(body)
    elif media == wire.NPY:
        arrays[op.tensors[0]] = npy.decode(body)
    else:
        table = _read_table(body, options)
        arrays[op.tensors[0]] = table.data
        if "dim" in op.parameters and not {"dim", "axis", "arg.dim", "arg.axis"} & options.keys():
            given["dim"] = 0  # down the rows

    for name, value in (
        *[(name.removeprefix("arg."), QueryText(text)) for name, text in options.items()],
        *arrays.items(),
    ):
        if name in given:
            raise InvalidArgumentError(f"the argument {show(name)} is given twice")
        given[name] = value
    arguments = op.complete(given)
    if stray := arrays.keys() - op.tensors:
        raise InvalidArgumentError(f"{min(stray)} is not a tensor; give it in the query")
    args = checked_settings(op, arguments)
    for name in op.tensors:
        args[name] = name
        if isinstance(arguments[name], QueryText):
            raise InvalidArgumentError(f"{name} is a tensor, and belongs in the body")
        if name not in arrays:
            with naming(name):
                arrays[name] = read_tensor(arguments[name])
    return Call(Program(arrays, [Step(op, args, op.outputs)], op.outputs, device, modes), table)


def _read_query(query: bytes) -> tuple[list[str], dict[str, str]]:
    modes, options = [], {}
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True) if query else ():
        if name == "mode":
            modes.append(value)
        elif name in options:
            raise InvalidArgumentError(f"{show(name)} is given twice in the query")
        else:
            options[name] = value
    return modes, options


def _read_table(body: memoryview, options: dict[str, str]) -> Table:
    header, skip, columns = (options.pop(name, None) for name in ("header", "skip", "columns"))
    if header not in (None, "true", "false"):
        raise InvalidArgumentError(f"header is {show(header)}; use true or false")
    if skip is not None and not (skip.isdecimal() and len(skip) < 10):
        raise InvalidArgumentError(f"skip is {show(skip)}; use a number of lines")
    layout = Layout(
        options.pop("delimiter", None),
        None if header is None else header == "true",
        None if skip is None else int(skip),
    )
    cells = read_cells(body, layout, MAX_TABLE_CELLS)
    return make_table(cells, None if columns is None else split_names(columns), options.pop("decimal", None))
