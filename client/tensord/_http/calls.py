"""Encode requests and decode replies. This module does no I/O, so the blocking and the async client share it."""

import collections
import functools
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar
from urllib.parse import quote, urlencode

import numpy as np

from tensord._arrays.conversion import is_array, to_array
from tensord._arrays.groups import with_group_keys
from tensord._display.markup import to_html
from tensord._display.replies import reply_blocks
from tensord.spec import dtypes, wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import (
    DTypeError,
    InvalidArgumentError,
    ServiceError,
    TensordError,
    from_problem,
    prefix_error,
    show,
)
from tensord.spec.ops import OPS
from tensord.spec.ops.parameters import as_scalar
from tensord.spec.symbolic.values import SymInt
from tensord.spec.wire import json_text, safetensors
from tensord.spec.wire.raw import Body

T = TypeVar("T")
Modes: TypeAlias = Sequence[str | Mapping[str, Any]]
Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]


class Scope(Protocol):
    """The open `td.mode` and `td.disable` blocks, as a request sees them. `_lazy/scopes.py` implements it."""

    wire_modes: list[dict[str, Any]]
    disable: str | None

    def collect_reports(self, reports: dict[str, Any], /) -> None: ...


class Request(NamedTuple):
    """An HTTP request, without the headers that the connection adds."""

    target: str  # The path and the query string.
    body: Body
    media: str = wire.SAFETENSORS  # The media type of both the body and the reply.
    method: str = "POST"
    headers: Headers = ()


class Response(NamedTuple):
    """An HTTP response whose body has been read."""

    status: int
    headers: Mapping[bytes, bytes]  # The names are in lower case.
    body: memoryview


@dataclass(frozen=True)
class Reply:
    """The service's reply to a call: the arrays by output name, and the reports by mode name."""

    outputs: dict[str, Array]
    reports: dict[str, Any]
    _timing: str = field(repr=False)

    @property
    def timings(self) -> dict[str, float]:
        """The seconds that the service spent in `decode`, `queue`, `compute` and `encode`, and on a GPU in `copy`."""
        return {name: float(ms) / 1000 for name, ms in re.findall(r"(\w+);dur=([\d.]+)", self._timing)}

    def _repr_html_(self) -> str:
        return to_html(reply_blocks(self.outputs, self.reports, self.timings))


def _to_json_value(value: Any) -> Any:
    """Convert a slice, a symbolic size, a complex number, an ellipsis or a dtype to its JSON form."""
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if isinstance(value, SymInt):
        return {"size": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    return "..." if value is Ellipsis else dtypes.NAMES[value]


to_json = json.JSONEncoder(separators=(",", ":"), default=_to_json_value, check_circular=False).encode


def idempotency_header() -> tuple[bytes, bytes]:
    """Return a new Idempotency-Key header, so that a request takes effect only once even if it is retried."""
    return b"idempotency-key", os.urandom(16).hex().encode()


def json_request(target: str, document: Mapping[str, Any] | None = None) -> Request:
    """Build a POST request with a JSON body, or a GET request if there is no document."""
    if document is None:
        return Request(target, Body.from_chunks([]), wire.JSON, "GET")
    return Request(target, Body.from_chunks([to_json(document).encode()]), wire.JSON)


def encode_call(
    op: str, arguments: Mapping[str, Any], device: str, modes: Modes, scope: Scope | None = None
) -> Request:
    """Build the request that runs one op. Tensors go in the safetensors body, and other arguments in its header."""
    definition = OPS.get(op)  # A newer service may have ops that this client does not know.
    if definition is not None:
        arguments = with_group_keys(definition, arguments)
    tensors: dict[str, Array] = {}
    settings: dict[str, Any] = {}

    def add_item(value: Any) -> str:
        tensors[key := f"{name}.{len(tensors)}"] = to_array(value)
        return key

    try:
        for name, value in arguments.items():
            parameter = definition.parameter_types.get(name) if definition else None
            if parameter is not None and parameter.is_tensor:
                if type(value) is not np.ndarray and type(scalar := as_scalar(value)) in parameter.python_types:
                    settings[name] = as_setting(name, scalar)
                else:
                    tensors[name] = to_array(value)
            elif parameter is not None and parameter.holds_tensors:
                settings[name] = parameter.convert(name, value, add_item)
            elif definition is None and is_array(value):
                tensors[name] = to_array(value)
            elif parameter is None and is_array(value):
                settings[name] = None  # The service will report the unknown argument, so skip the upload.
            else:
                settings[name] = as_setting(name, value)

        # A NumPy scalar may take part in type promotion, in which case it is sent as a tensor.
        for name in definition.tensor_parameters if definition else ():
            if definition and name in settings and isinstance(value := arguments[name], np.generic):
                typed = definition.typed_scalar(name, value, {**settings, **tensors}, to_array)
                if isinstance(typed, np.ndarray):
                    tensors[name] = typed
                    del settings[name]
    except TensordError as error:
        raise prefix_error(prefix_error(error, name), op) from None

    mode_texts: tuple[str, ...] = ()
    if modes or scope:
        mode_texts = tuple([mode if type(mode) is str else to_json(mode) for mode in mode_stack(modes, scope)])
    target = _op_target(op, device, mode_texts, scope.disable if scope else None)
    return Request(target, safetensors.encode(tensors, to_json(settings)))


def mode_stack(modes: Modes, scope: Scope | None) -> list[Any]:
    """Return the modes of the open `td.mode` blocks, followed by the modes passed with this request."""
    request_modes = [modes] if isinstance(modes, str | Mapping) else modes
    return [_encode_mode(mode) for mode in (*(scope.wire_modes if scope else ()), *request_modes)]


def _encode_mode(mode: Any) -> Any:
    if isinstance(mode, Mapping):
        return {name: as_setting(name, value) for name, value in mode.items()}
    if not isinstance(mode, str):
        raise InvalidArgumentError(f"a mode is a name, or a dict of its name and settings, not {show(mode)}")
    return str(mode)


@functools.lru_cache(maxsize=256)
def _op_target(op: str, device: str, modes: tuple[str, ...], disable: str | None) -> str:
    options = {"device": None if device == "cpu" else device, "disable": disable}
    query = urlencode([*[(name, value) for name, value in options.items() if value], *[("mode", m) for m in modes]])
    return f"/v1/ops/{quote(op, safe='')}{'?' if query else ''}{query}"


def as_setting(name: str, value: Any) -> Any:
    """Convert an argument that is not a tensor to a value that `to_json` can encode."""
    if isinstance(value, int) and value.bit_length() > 1024:
        raise InvalidArgumentError(f"{show(value)} is too large")
    if value is None or isinstance(value, (int, float, complex, str)):
        return value
    if name == "dtype":
        try:
            return dtypes.NAMES[dtypes.native(np.dtype(value))]
        except TypeError:
            raise DTypeError(f"{show(value)} is not a dtype; give its name, or NumPy's") from None
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind in "mM":  # `tolist` would turn dates and durations into bare integers.
            raise DTypeError(f"{value.dtype} does not hold plain numbers")
        return as_setting(name, value.tolist())
    if isinstance(value, list | tuple):
        return [as_setting(name, item) for item in value]
    raise InvalidArgumentError(
        f"a {type(value).__name__} cannot be sent as this argument; use numbers, strings or lists"
    )


def raise_for_status(response: Response) -> None:
    if response.status not in (200, 201, 204):
        raise parse_error(response)


def _decode_body(response: Response, decode: Callable[[memoryview], T]) -> T:
    if response.status != 200:
        raise_for_status(response)
    try:
        return decode(response.body)
    except TensordError as error:
        raise ServiceError(f"the reply is not tensord's; check the URL ({error})") from None


def decode_json(response: Response) -> dict[str, Any]:
    return _decode_body(response, json_text.parse_object)


# Reports travel in the header, and a long trace would exceed the usual limit.
_decode_safetensors = functools.partial(safetensors.decode, max_header=math.inf)


def decode_tensors(response: Response) -> tuple[dict[str, Array], dict[str, Any]]:
    return _decode_body(response, _decode_safetensors)


def decode_reply(response: Response, scope: Scope | None = None) -> Reply:
    outputs, metadata = decode_tensors(response)
    if scope is not None:
        scope.collect_reports(metadata.get("reports", {}))
    return Reply(outputs, metadata.get("reports", {}), response.headers.get(b"server-timing", b"").decode("latin-1"))


def parse_error(response: Response) -> TensordError:
    """Return the exception that an error response describes, or a `ServiceError` if tensord did not write it."""
    try:
        return from_problem(json.loads(bytes(response.body)), response.status)
    except (ValueError, KeyError, TypeError):
        text = str(response.body[:200], errors="replace")
        error = ServiceError(f"the reply is HTTP {response.status}, and not tensord's; check the URL: {show(text)}")
        error.status = response.status
        return error


def unpack_outputs(reply: Reply) -> Any:
    """Return a single output as an array, and several as a named tuple."""
    outputs = reply.outputs
    # An op that returns a list names its results out0, out1 and so on, even if there is only one.
    is_single = len(outputs) == 1 and "out0" not in outputs
    return next(iter(outputs.values())) if is_single else _tuple_type(tuple(outputs))(*outputs.values())


@functools.cache
def _tuple_type(names: tuple[str, ...]) -> Any:
    class Outputs(collections.namedtuple("Outputs", names, rename=True)):  # type: ignore[misc]
        def __reduce__(self) -> Any:  # Pickle cannot find this class by name.
            return _unpickle_outputs, (names, tuple(self))

    return Outputs


def _unpickle_outputs(names: tuple[str, ...], values: tuple[Array, ...]) -> Any:
    return _tuple_type(names)(*values)
