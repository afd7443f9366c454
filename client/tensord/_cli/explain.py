"""`tensord explain`, which describes a program in a JSON file without running it."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tensord._cli import completion, display, terminal
from tensord._cli.options import AsJson, UrlOrEmbedded, connected_or_embedded
from tensord._display.explanations import explanation_blocks
from tensord._namespace.explanation import Explanation
from tensord.spec.errors import (
    InvalidArgumentError,
    MalformedDataError,
    ServiceError,
    TensordError,
    error_prefix,
    prefix_error,
    show,
)
from tensord.spec.wire import json_text

_SIZE = re.compile(r"\s*(\w+)\s*=\s*([0-9](?:_?[0-9]){0,18})\s*")
_PROGRAM_ERROR_STATUSES = (400, 404, 410, 413, 422)


def explain(
    file: Annotated[Path, typer.Argument(help="A program in JSON, as /v1/run takes it; - is standard input.")],
    at: Annotated[list[str] | None, typer.Option(metavar="B=32", help="Sizes for its symbols, as B=32,N=8.")] = None,
    device: Annotated[
        str | None,
        typer.Option(help="In place of the program's; else TENSORD_DEVICE or cpu.", autocompletion=completion.devices),
    ] = None,
    url: UrlOrEmbedded = None,
    as_json: AsJson = False,
) -> None:
    """Say what a program will do, without running it."""
    sizes, source = _parse_sizes(at or ()), "standard input" if str(file) == "-" else str(file)
    with error_prefix(source):
        program = _read_program(file)
    with connected_or_embedded(url, device) as service:
        if device or program.get("device") in (None, ""):
            program["device"] = service.device
        try:
            reply = service._connection.send_json("/v1/explain", program)
        except TensordError as error:
            if error.step is not None:
                prefix_error(error, f"step {error.step}")
            is_program_error = error.status in _PROGRAM_ERROR_STATUSES and not isinstance(error, ServiceError)
            raise prefix_error(error, source) if is_program_error else error from None

    try:
        explanation = Explanation._from_json(reply, {})
        reply = (_substitute_sizes(explanation, sizes) if sizes else explanation)._reply
        blocks = explanation_blocks(reply, {})
    except TensordError:
        raise
    except (LookupError, TypeError, AttributeError):
        raise ServiceError("the reply is not tensord's; check the URL") from None
    if as_json:
        terminal.print_json(reply)
    else:
        terminal.print_blocks(blocks)


def _parse_sizes(flags: Sequence[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for pair in (pair for text in flags for pair in text.split(",")):
        if not (match := _SIZE.fullmatch(pair)):
            raise InvalidArgumentError(f"--at takes a symbol and a whole number, such as B=32, not {show(pair)}")
        if sizes.setdefault(match[1], int(match[2])) != int(match[2]):
            raise InvalidArgumentError(f"--at gives {match[1]} two sizes")
    return sizes


def _substitute_sizes(explanation: Explanation, sizes: dict[str, int]) -> Explanation:
    try:
        result = explanation.at(**sizes)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"--at: {error.detail.removeprefix('at: ')}") from None
    for name, symbol in explanation.symbols.items():
        if name not in result.symbols and name not in sizes:
            display.say(
                f"{name} depends on the data of step {symbol['step']}, and is taken at its bound, {symbol['max']}"
            )
    return result


def _read_program(file: Path) -> dict[str, Any]:
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read it: {error.strerror}") from None
    if not data.strip():
        raise MalformedDataError("it is empty")
    program = json_text.parse_object(data)
    if not (program.get("inputs") or program.get("steps")):
        raise MalformedDataError('it has no "inputs" and no "steps", so it is not a program')
    return program
