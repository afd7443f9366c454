"""From a program's document to the program."""

from collections.abc import Mapping
from typing import Any

from tensord.spec import limits, wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import (
    InvalidArgumentError,
    TensordError,
    TooLargeError,
    UnsupportedMediaTypeError,
    show,
)
from tensord.spec.names import validate_name
from tensord.spec.ops import find_op
from tensord.spec.ops.parameters import NOT_FINITE, as_scalar
from tensord.spec.program import Program, Step
from tensord.spec.promotion import SCALAR_DTYPES
from tensord.spec.symbolic.values import validate_symbol_name
from tensord.spec.wire import json_text, safetensors
from tensord_service.api.codecs.inputs import is_unnamed, text
from tensord_service.api.codecs.mode_stacks import read_disable, read_mode
from tensord_service.api.codecs.symbols import BoundSymbols, about_input
from tensord_service.dispatch import hooks

FIELDS = ("inputs", "steps", "fetch", "keep", "release", "store", "device", "modes", "disable")
_STEP_FIELDS = ("op", "args", "out", "modes", "disable", "symbols")
_PLAIN_STEP = frozenset(_STEP_FIELDS[:3])
_RESERVED = frozenset(("", "...", "__metadata__", *NOT_FINITE))
_WORDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
_IN_THE_BODY = "it is in the body already, so its entry may hold only a device, requires_grad, its dtype and its shape"
MAX_NAME = 256


def require_no_query(query: bytes) -> None:
    if query:
        raise InvalidArgumentError("a program's device and modes are fields of the body, and not of the query")


def parse_program(media: str, body: memoryview) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors of the body, and its JSON."""
    if media == wire.SAFETENSORS:
        return safetensors.decode(body)
    if media != wire.JSON:
        raise UnsupportedMediaTypeError(f"a program is {wire.JSON} or {wire.SAFETENSORS}, not {media}")
    return {}, json_text.parse_object(body)


def read_program(arrays: Mapping[str, Array], document: dict[str, Any], symbols: BoundSymbols) -> Program:
    only_fields("a program", document, FIELDS)
    reader = _Reader(symbols)
    given = field(document, "inputs", dict)
    for name in {**arrays, **given}:
        reader.read_input(_name(name), arrays.get(name), given.get(name))
    reader.symbols.finish()
    listed = field(document, "steps", list)
    if len(listed) > (most := limits.current.get().steps):
        raise TooLargeError(f"a program may have {most} steps, and this one has {len(listed)}")
    steps = [reader.read_step(position, step) for position, step in enumerate(listed)]
    return Program(
        reader.inputs.sources,
        steps,
        fetch=list(dict.fromkeys(map(_name, field(document, "fetch", list)))),
        keep=list(dict.fromkeys(map(_name, field(document, "keep", list)))),
        release=[text("a ref in release", ref) for ref in field(document, "release", list)],
        device=field(document, "device", str) or "cpu",
        modes=[read_mode(mode) for mode in field(document, "modes", list)],
        input_devices=reader.inputs.input_devices,
        requires_grad=reader.inputs.requires_grad,
        disable=read_disable(document.get("disable")),
        symbols={*reader.symbols.names, *reader.counts},
        store=_read_store(field(document, "store", dict)),
    )


def _read_store(given: dict[str, Any]) -> dict[str, str]:
    store = {_name(result): validate_name(name) for result, name in given.items()}
    if len(set(store.values())) < len(store):
        raise InvalidArgumentError("store gives two results the same name")
    return store


class _Reader:
    def __init__(self, symbols: BoundSymbols) -> None:
        self.inputs, self.symbols, self.counts = symbols.inputs, symbols, set[str]()
        self._scalars: dict[str, Any] = {}
        self._check = hooks.request.get().check

    def read_input(self, name: str, array: Array | None, given: Any) -> None:
        """A tensor in a safetensors body may have an entry in `inputs` too, for all but its data."""
        self._check()
        try:
            if array is not None and given is None:
                self.inputs.add(name, array)
            elif type(given) is dict and "complex" not in given:
                self._read_entry(name, array, self.inputs.take_options(name, given))
            elif array is not None:
                raise InvalidArgumentError(_IN_THE_BODY)
            else:
                self.inputs.add(name, given)
                if type(number := as_scalar(given)) in SCALAR_DTYPES:
                    self._scalars[name] = number
        except TensordError as error:
            raise about_input(error, name) from None

    def _read_entry(self, name: str, array: Array | None, entry: dict[str, Any]) -> None:
        if array is not None or "ref" in entry:
            dtype, shape = entry.pop("dtype", None), entry.pop("shape", None)
            if array is not None and entry:
                raise InvalidArgumentError(_IN_THE_BODY)
            self.inputs.add(name, entry if array is None else array)
            self.symbols.declare(name, dtype, shape)
        elif "data" not in entry:
            self.symbols.describe(name, entry)
        else:
            has_symbols = type(entry.get("shape")) is list and str in map(type, entry["shape"])
            shape = entry.pop("shape") if has_symbols else None
            self.inputs.add(name, entry)
            self.symbols.declare(name, None, shape, may_be_flat=True)

    def read_step(self, position: int, step: Any) -> Step:
        self._check()
        try:
            if type(step) is not dict or "op" not in step or "out" not in step:
                raise InvalidArgumentError(f'a step is {{"op": ..., "args": ..., "out": [...]}}, not {show(step)}')
            if not (is_plain := step.keys() <= _PLAIN_STEP):
                only_fields("a step", step, _STEP_FIELDS)
            op, args, out = find_op(text("op", step["op"])), step.get("args"), step["out"]
            arguments = op.complete(args if type(args) is dict else field(step, "args", dict))
            if self._scalars:  # an input that is a bare number adapts to the tensor beside it
                arguments.update({name: self._with_scalars(arguments[name]) for name in op.tensor_parameters})
            names = out if type(out) is list else [out] if type(out) is str else field(step, "out", list)
            read = Step(op, op.convert(arguments, self._as_tensor, self.symbols.meaning), list(map(_name, names)))
            if not is_plain:
                read.modes = [read_mode(mode) for mode in field(step, "modes", list)]
                read.disable = read_disable(step.get("disable"))
                read.symbols = list(map(validate_symbol_name, field(step, "symbols", list)))
                self.counts.update(read.symbols)
            return read
        except TensordError as error:
            raise error.with_fields(step=position) from None

    def _with_scalars(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._scalars.get(item, item) if isinstance(item, str) else item for item in value]
        return self._scalars.get(value, value) if isinstance(value, str) else value

    def _as_tensor(self, value: Any) -> str:
        if type(value) is str and value not in NOT_FINITE and not is_unnamed(value):
            return value
        return self.inputs.add_unnamed(value)


def field(document: dict[str, Any], name: str, kind: type) -> Any:
    """Every field is optional, and null means the same as leaving it out."""
    value = document.get(name)
    if value is not None and type(value) is not kind:
        raise InvalidArgumentError(f"{name} is {show(value)}, but should be {_WORDS[kind]}")
    return kind() if value is None else value


def only_fields(what: str, document: dict[str, Any], fields: tuple[str, ...]) -> None:
    if unknown := document.keys() - fields:
        raise InvalidArgumentError(f"{what} has no field {show(min(unknown))}; it has {', '.join(fields)}")


def _name(name: Any) -> str:
    if type(name) is not str or name in _RESERVED or len(name) > MAX_NAME or not name.isprintable():
        raise InvalidArgumentError(
            f"{show(name)} cannot name a tensor; use up to {MAX_NAME} printable characters, other than "
            "NaN, Infinity, -Infinity, ... and __metadata__"
        )
    return name
