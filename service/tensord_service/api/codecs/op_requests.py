"""From a request for one op, in any format, to a program of one step."""

import contextlib
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import numpy as np

from tensord.spec import wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, show
from tensord.spec.ops.casts import to_device
from tensord.spec.ops.definition import Op
from tensord.spec.program import ModeSpec, Program, Step
from tensord.spec.tables.cells import CsvOptions, read_cells
from tensord.spec.tables.table import Table, make_table, split_names
from tensord.spec.wire import json_text, npy, safetensors
from tensord_service.api.codecs.inputs import Inputs
from tensord_service.api.codecs.mode_stacks import read_disable, read_queried_mode

MAX_TABLE_CELLS = 1 << 25
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class _QueryText(str):
    pass


class OpCall(NamedTuple):
    program: Program
    table: Table | None
    echo: Array | None = None  # the table's numbers, if the reply should have them too


def decode_call(op: Op, query: bytes, media: str, body: memoryview) -> OpCall:
    modes, options = _read_query(query)
    arrays: dict[str, Array] = {}
    given: dict[str, Any] = {}
    table = echo = None
    if media == wire.JSON:
        given = json_text.parse_object(body) if body or op.tensor_parameters else {}
    elif media == wire.SAFETENSORS:
        arrays, given = safetensors.decode(body)
    elif media == wire.NPY:
        arrays[_first_tensor(op)] = npy.decode(body)
    else:
        if (echoes := options.pop("echo", "false")) not in ("true", "false"):
            raise InvalidArgumentError(f"echo is {show(echoes)}; use true or false")
        table = read_table(body, options)
        echo = table.data.copy() if echoes == "true" else None  # a kernel may write over its operand
        arrays[_first_tensor(op)] = table.data
        if "carry" in op.parameters and not {"dim", "axis", "arg.dim", "arg.axis"} & options.keys():
            given["dim"] = 0  # down the rows
    return OpCall(program_of(op, arrays, given, options, modes), table, echo)


def program_of(
    op: Op, arrays: dict[str, Array], given: dict[str, Any], options: dict[str, str], modes: list[ModeSpec]
) -> Program:
    """The arguments are in three places: tensors, JSON values, and text as in a query."""
    device, disable = options.pop("device", "cpu"), read_disable(options.pop("disable", None))
    queried = {name.removeprefix("arg."): _QueryText(text) for name, text in options.items()}
    # A list of tensors, or an index, names its tensors in the body; their names hold a dot, as no argument's does.
    listed = {name: arrays.pop(name) for name in list(arrays) if "." in name}
    for name, value in (*queried.items(), *arrays.items()):
        if name in given:
            raise InvalidArgumentError(f"the argument {show(name)} is given twice")
        given[name] = value
    arguments = op.complete({"device": device, **given} if op.function is to_device else given)
    if queried or arrays.keys() - op.tensor_parameters:
        arguments = {name: _checked_source(op, name, value) for name, value in arguments.items()}
    inputs = Inputs()

    def as_tensor(value: Any) -> str:
        return inputs.add_unnamed(listed.get(value, value) if isinstance(value, str) else value)

    step = Step(op, op.convert(arguments, as_tensor), None)
    return Program(
        inputs.sources, [step], None, device, modes, (), (), inputs.input_devices, inputs.requires_grad, disable
    )


def _first_tensor(op: Op) -> str:
    if not op.tensor_parameters:
        raise InvalidArgumentError("it takes no tensor, so its body is JSON")
    return op.tensor_parameters[0]


def _checked_source(op: Op, name: str, value: Any) -> Any:
    """The query holds JSON, or a bare word; a list may drop its brackets."""
    kind = op.parameter_types[name]
    if isinstance(value, np.ndarray) and name not in op.tensor_parameters:
        raise InvalidArgumentError(f"{name} is not a tensor; give it in the query")
    if not isinstance(value, _QueryText):
        return value
    if kind.python_types == {bool}:
        return _TRUTHS.get(value.lower(), str(value))
    if kind.is_tensor and not kind.python_types - {type(None)}:
        raise InvalidArgumentError(f"{name} is a tensor, and belongs in the body")
    for text in () if str in kind.python_types else (value, f"[{value}]"):
        with contextlib.suppress(MalformedDataError):
            parsed = json_text.parse(text.encode(errors="replace"))
            is_one_of_a_list = kind.item and not kind.python_types - {type(None)} and type(parsed) is int
            return [parsed] if is_one_of_a_list else parsed
    return str(value)


def _read_query(query: bytes) -> tuple[list[ModeSpec], dict[str, str]]:
    modes, options = [], dict[str, str]()
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True) if query else ():
        if name == "mode":
            modes.append(read_queried_mode(value))
        else:
            _add_option(options, name, value)
    return modes, options


def read_options(query: bytes) -> dict[str, str]:
    """A query in which nothing repeats."""
    options: dict[str, str] = {}
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        _add_option(options, name, value)
    return options


def _add_option(options: dict[str, str], name: str, value: str) -> None:
    if name in options:
        raise InvalidArgumentError(f"{show(name)} is given twice in the query")
    options[name] = value


def read_table(body: memoryview, options: dict[str, str]) -> Table:
    header, skip, columns = (options.pop(name, None) for name in ("header", "skip", "columns"))
    if header not in (None, "true", "false"):
        raise InvalidArgumentError(f"header is {show(header)}; use true or false")
    if skip is not None and not (skip.isdecimal() and len(skip) < 10):
        raise InvalidArgumentError(f"skip is {show(skip)}; use a number of lines")
    layout = CsvOptions(
        options.pop("delimiter", None),
        None if header is None else header == "true",
        None if skip is None else int(skip),
    )
    cells = read_cells(body, layout, MAX_TABLE_CELLS)
    wanted, dtype = None if columns is None else split_names(columns), options.get("dtype", options.get("arg.dtype"))
    return make_table(cells, wanted, options.pop("decimal", None), dtype=dtype)
