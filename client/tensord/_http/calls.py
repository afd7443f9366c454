"""A call as bytes, and its reply from bytes. No I/O here, so the blocking and the async client share all of it."""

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

    wire: list[dict[str, Any]]
    disable: str | None

    def take(self, reports: dict[str, Any], /) -> None: ...


class Request(NamedTuple):
    target: str  # the path and the query
    body: Body
    media: str = wire.SAFETENSORS  # of the body, and of the reply
    method: str = "POST"
    headers: Headers = ()


class Response(NamedTuple):
    status: int
    headers: Mapping[bytes, bytes]  # by their names in lower case
    body: memoryview


@dataclass(frozen=True)
class Reply:
    """All that the service answered: arrays by output name, and each mode's report by its name."""

    outputs: dict[str, Array]
    reports: dict[str, Any]
    _timing: str = field(repr=False)

    @property
    def timings(self) -> dict[str, float]:
        """The seconds that the service spent in `decode`, `queue`, `compute` and `encode`; on a card, also `copy`."""
        return {name: float(ms) / 1000 for name, ms in re.findall(r"(\w+);dur=([\d.]+)", self._timing)}

    def _repr_html_(self) -> str:
        return to_html(reply_blocks(self.outputs, self.reports, self.timings))


def _on_the_wire(value: Any) -> Any:
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if isinstance(value, SymInt):
        return {"size": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    return "..." if value is Ellipsis else dtypes.NAMES[value]


to_json = json.JSONEncoder(separators=(",", ":"), default=_on_the_wire, check_circular=False).encode


def new_key() -> tuple[bytes, bytes]:
    """The header of a request that keeps, stores or deletes: however often it is sent, it takes effect once."""
    return b"idempotency-key", os.urandom(16).hex().encode()


def json_request(target: str, document: Mapping[str, Any] | None = None) -> Request:
    """A POST, or without a document a GET."""
    if document is None:
        return Request(target, Body.from_chunks([]), wire.JSON, "GET")
    return Request(target, Body.from_chunks([to_json(document).encode()]), wire.JSON)


def encode_call(
    op: str, arguments: Mapping[str, Any], device: str, modes: Modes, scope: Scope | None = None
) -> Request:
    known = OPS.get(op)  # a newer service may have ops that this client does not know
    tensors: dict[str, Array] = {}
    rest: dict[str, Any] = {}

    def add_item(value: Any) -> str:
        tensors[listed := f"{name}.{len(tensors)}"] = to_array(value)
        return listed

    try:
        for name, value in arguments.items():
            kind = known.parameter_types.get(name) if known else None
            if kind is not None and kind.is_tensor:
                if type(value) is not np.ndarray and type(scalar := as_scalar(value)) in kind.python_types:
                    rest[name] = as_setting(name, scalar)
                else:
                    tensors[name] = to_array(value)
            elif kind is not None and kind.holds_tensors:
                rest[name] = kind.convert(name, value, add_item)
            elif known is None and is_array(value):
                tensors[name] = to_array(value)
            elif kind is None and is_array(value):
                rest[name] = None  # the service names the unknown argument, without an upload
            else:
                rest[name] = as_setting(name, value)
        for name in known.tensor_parameters if known else ():
            if known and name in rest and isinstance(value := arguments[name], np.generic):
                typed = known.typed_scalar(name, value, {**rest, **tensors}, to_array)
                if isinstance(typed, np.ndarray):
                    tensors[name] = typed
                    del rest[name]
    except TensordError as error:
        raise prefix_error(prefix_error(error, name), op) from None
    texts = (
        tuple([mode if type(mode) is str else to_json(mode) for mode in stack(modes, scope)]) if modes or scope else ()
    )
    target = _target(op, device, texts, scope.disable if scope else None)
    return Request(target, safetensors.encode(tensors, to_json(rest)))


def stack(modes: Modes, scope: Scope | None) -> list[Any]:
    """A request's modes go on top of those of the open blocks."""
    listed = [modes] if isinstance(modes, str | Mapping) else modes
    return [_plain_mode(mode) for mode in (*(scope.wire if scope else ()), *listed)]


def _plain_mode(mode: Any) -> Any:
    if isinstance(mode, Mapping):
        return {name: as_setting(name, value) for name, value in mode.items()}
    if not isinstance(mode, str):
        raise InvalidArgumentError(f"a mode is a name, or a dict of its name and settings, not {show(mode)}")
    return str(mode)


@functools.lru_cache(maxsize=256)
def _target(op: str, device: str, modes: tuple[str, ...], disable: str | None) -> str:
    options = {"device": None if device == "cpu" else device, "disable": disable}
    query = urlencode([*[(name, value) for name, value in options.items() if value], *[("mode", m) for m in modes]])
    return f"/v1/ops/{quote(op, safe='')}{'?' if query else ''}{query}"


def as_setting(name: str, value: Any) -> Any:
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
        if value.dtype.kind in "mM":  # `tolist` would turn it into bare integers
            raise DTypeError(f"{value.dtype} does not hold plain numbers")
        return as_setting(name, value.tolist())
    if isinstance(value, list | tuple):
        return [as_setting(name, item) for item in value]
    raise InvalidArgumentError(f"a {type(value).__name__} cannot be sent as this argument")


def check(response: Response) -> None:
    if response.status not in (200, 201, 204):
        raise error_in(response)


def _decoded(response: Response, decode: Callable[[memoryview], T]) -> T:
    if response.status != 200:
        check(response)
    try:
        return decode(response.body)
    except TensordError as error:
        raise ServiceError(f"the reply is not tensord's; check the URL ({error})") from None


def decode_json(response: Response) -> dict[str, Any]:
    return _decoded(response, json_text.parse_object)


_decode_reply = functools.partial(safetensors.decode, max_header=math.inf)  # a long trace is in the header


def decode_tensors(response: Response) -> tuple[dict[str, Array], dict[str, Any]]:
    return _decoded(response, _decode_reply)


def decode_reply(response: Response, scope: Scope | None = None) -> Reply:
    outputs, rest = decode_tensors(response)
    if scope is not None:
        scope.take(rest.get("reports", {}))
    return Reply(outputs, rest.get("reports", {}), response.headers.get(b"server-timing", b"").decode("latin-1"))


def error_in(response: Response) -> TensordError:
    try:
        return from_problem(json.loads(bytes(response.body)), response.status)
    except (ValueError, KeyError, TypeError):
        text = str(response.body[:200], errors="replace")
        error = ServiceError(f"the reply is HTTP {response.status}, and not tensord's; check the URL: {show(text)}")
        error.status = response.status
        return error


def results(reply: Reply) -> Any:
    """One output as itself; several as a named tuple."""
    outputs = reply.outputs
    is_one = len(outputs) == 1 and "out0" not in outputs  # an op that gives a list names its results out0, out1, ...
    return next(iter(outputs.values())) if is_one else _tuple_type(tuple(outputs))(*outputs.values())


@functools.cache
def _tuple_type(names: tuple[str, ...]) -> Any:
    class Outputs(collections.namedtuple("Outputs", names, rename=True)):  # type: ignore[misc]
        def __reduce__(self) -> Any:  # so that results can cross to another process
            return _rebuilt, (names, tuple(self))

    return Outputs


def _rebuilt(names: tuple[str, ...], values: tuple[Array, ...]) -> Any:
    return _tuple_type(names)(*values)
