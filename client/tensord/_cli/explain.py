"""`tensord explain`."""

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
_ABOUT_THE_PROGRAM = (400, 404, 410, 413, 422)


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
    sizes, source = _sizes(at or ()), "standard input" if str(file) == "-" else str(file)
    with error_prefix(source):
        program = _read(file)
    with connected_or_embedded(url, device) as service:
        if device or program.get("device") in (None, ""):
            program["device"] = service.device
        try:
            reply = service._connection.send_json("/v1/explain", program)
        except TensordError as error:
            if error.step is not None:
                prefix_error(error, f"step {error.step}")
            is_the_programs = error.status in _ABOUT_THE_PROGRAM and not isinstance(error, ServiceError)
            raise prefix_error(error, source) if is_the_programs else error from None
    try:
        plan = Explanation._from_json(reply, {})
        reply = (_at(plan, sizes) if sizes else plan)._reply
        blocks = explanation_blocks(reply, {})
    except TensordError:
        raise
    except (LookupError, TypeError, AttributeError):
        raise ServiceError("the reply is not tensord's; check the URL") from None
    if as_json:
        terminal.print_json(reply)
    else:
        terminal.print_blocks(blocks)


def _sizes(given: Sequence[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for pair in (pair for text in given for pair in text.split(",")):
        if not (found := _SIZE.fullmatch(pair)):
            raise InvalidArgumentError(f"--at takes a symbol and a whole number, such as B=32, not {show(pair)}")
        if sizes.setdefault(found[1], int(found[2])) != int(found[2]):
            raise InvalidArgumentError(f"--at gives {found[1]} two sizes")
    return sizes


def _at(plan: Explanation, sizes: dict[str, int]) -> Explanation:
    try:
        fixed = plan.at(**sizes)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"--at: {error.detail.removeprefix('at: ')}") from None
    for name, new in plan.symbols.items():
        if name not in fixed.symbols and name not in sizes:
            display.say(f"{name} depends on the data of step {new['step']}, and is taken at its bound, {new['max']}")
    return fixed


def _read(file: Path) -> dict[str, Any]:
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
