"""Decode a request for one op, in any format, into a program of one step."""

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensord.spec import wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, show
from tensord.spec.ops.casts import to_device
from tensord.spec.ops.definition import Op
from tensord.spec.program import ModeSpec, Program, Step
from tensord.spec.tables.options import Budget, runs_along_rows
from tensord.spec.tables.readers.signatures import naming_real_format
from tensord.spec.wire import json_text, npy, safetensors
from tensord_service.api.codecs.inputs import Inputs
from tensord_service.api.codecs.mode_stacks import read_disable
from tensord_service.api.codecs.queries import pop_flag, read_query
from tensord_service.api.codecs.tables import read_table

if TYPE_CHECKING:
    from tensord.spec.tables.table import Table

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class _QueryText(str):
    """An argument from the query, which has yet to be parsed."""


class OpCall(NamedTuple):
    """A decoded request: its program, and its table if the body was one."""

    program: Program
    table: "Table | None"
    echo: Array | None = None  # the table's numbers, if the reply should have them too


def decode_call(op: Op, query: bytes, media: str, charset: str | None, body: memoryview, budget: Budget) -> OpCall:
    """Decode the query and the body of `POST /v1/ops/{op}`."""
    modes: list[ModeSpec] = []
    options = read_query(query, modes)
    arrays: dict[str, Array] = {}
    values: dict[str, Any] = {}
    table = echo = None
    if media == wire.JSON:
        with naming_real_format(body):
            values = json_text.parse_object(body) if body or op.tensor_parameters else {}
    elif media == wire.SAFETENSORS:
        arrays, values = safetensors.decode(body)
    elif media == wire.NPY:
        arrays[_first_tensor(op)] = npy.decode(body)
    else:
        if "by" in options and "by" not in op.parameters:
            raise InvalidArgumentError("it does not work on groups; by is for scans, windows and recurrences")
        echoes, operand = pop_flag(options, "echo"), _first_tensor(op)
        if charset:
            options.setdefault("encoding", charset)
        table = read_table(body, media, options, budget, op_takes_dtype="dtype" in op.parameters)
        echo = table.data.copy() if echoes else None  # a kernel may write over its operand
        arrays[operand] = table.data
        if table.groups is not None:
            arrays["by"] = table.groups.keys()
        if runs_along_rows(op) and not {"dim", "axis", "arg.dim", "arg.axis"} & options.keys():
            values["dim"] = 0

    program = op_program(op, arrays, values, options, modes)
    if table is not None and table.groups is not None and program.steps[0].args["dim"] in (1, -1):
        raise InvalidArgumentError("by groups the rows, so the op must run down them; leave out dim")
    return OpCall(program, table, echo)


def op_program(
    op: Op, arrays: dict[str, Array], values: dict[str, Any], options: dict[str, str], modes: list[ModeSpec]
) -> Program:
    """Build the program for one op. Its arguments come as tensors, as JSON values, and as the text of a query."""
    device, disable = options.pop("device", "cpu"), read_disable(options.pop("disable", None))
    from_query = {name.removeprefix("arg."): _QueryText(text) for name, text in options.items()}
    # A name with a dot is not an argument's. It is a tensor that a list or an index among the arguments refers to.
    nested = {name: arrays.pop(name) for name in list(arrays) if "." in name}
    for name, value in (*from_query.items(), *arrays.items()):
        if name in values:
            raise InvalidArgumentError(f"the argument {show(name)} is given twice")
        values[name] = value
    arguments = op.complete({"device": device, **values} if op.function is to_device else values)
    if from_query or arrays.keys() - op.tensor_parameters:
        arguments = {name: _read_argument(op, name, value) for name, value in arguments.items()}
    inputs = Inputs()

    def as_tensor(value: Any) -> str:
        return inputs.add_unnamed(nested.get(value, value) if isinstance(value, str) else value)

    step = Step(op, op.convert(arguments, as_tensor), None)
    return Program(
        inputs.sources, [step], None, device, modes, (), (), inputs.input_devices, inputs.requires_grad, disable
    )


def _first_tensor(op: Op) -> str:
    if not op.tensor_parameters:
        raise InvalidArgumentError("it takes no tensor, so its body is JSON")
    return op.tensor_parameters[0]


def _read_argument(op: Op, name: str, value: Any) -> Any:
    """Check that an argument was sent in the right part of the request, and parse it if it is from the query.

    A value in the query is JSON or a bare word, and a list may omit its brackets.
    """
    kind = op.parameter_types[name]
    if isinstance(value, np.ndarray) and name not in op.tensor_parameters:
        raise InvalidArgumentError(f"{name} is not a tensor; give it in the query")
    if not isinstance(value, _QueryText):
        return value
    if kind.python_types == {bool}:
        return _BOOLEANS.get(value.lower(), str(value))
    if kind.is_tensor and not kind.python_types - {type(None)}:
        raise InvalidArgumentError(f"{name} is a tensor, and belongs in the body")
    if str in kind.python_types:
        return str(value)

    for text in (value, f"[{value}]"):
        with contextlib.suppress(MalformedDataError):
            parsed = json_text.parse(text.encode(errors="replace"))
            is_one_of_a_list = kind.item and not kind.python_types - {type(None)} and type(parsed) is int
            return [parsed] if is_one_of_a_list else parsed
    return str(value)
