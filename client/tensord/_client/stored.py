"""The tensors that a service stores under names."""

import builtins
import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self
from urllib.parse import quote, urlencode

import numpy as np

from tensord._client import calls
from tensord._client.arrays import to_array
from tensord._lazy import abstract
from tensord._lazy.graph import Value
from tensord._lazy.session import Session
from tensord._lazy.tensor import RemoteTensor, check_same_service
from tensord.spec import dtypes, gaps, wire
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import InvalidArgumentError, NotFoundError, TooLargeError, naming, show
from tensord.spec.names import checked_name
from tensord.spec.tensor import Tensor
from tensord.spec.wire import safetensors
from tensord.spec.wire.raw import Body

_PAGE = 1000


class NoSuchNameError(NotFoundError, KeyError):
    """No tensor is stored under this name."""


@dataclass(frozen=True)
class TensorInfo:
    """One version of a stored tensor. Each write gives a new `etag`."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    nbytes: int
    etag: str
    modified: datetime
    masked: bool

    @classmethod
    def _of(cls, entry: Mapping[str, Any]) -> Self:
        dtype, shape, modified = dtypes.named(entry["dtype"]), tuple(entry["shape"]), entry["modified"]
        masked = entry.get("masked", False)
        return cls(entry["name"], dtype, shape, entry["bytes"], entry["etag"], datetime.fromisoformat(modified), masked)


class StoredTensors(MutableMapping[str, Any]):
    """`service.tensors`: the tenant's named tensors, which outlive the connection and a restart."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping's own would load every tensor

    def __init__(self, session: Callable[[], Session], device: str) -> None:
        self._session, self._device = session, device

    def __getitem__(self, name: str) -> Tensor:
        """The present version, which stays on the service. A write to either does not change the other."""
        session = self._session()
        with _looking_up(name):
            return RemoteTensor(session.load(name, session.device(self._device)))

    def __setitem__(self, name: str, x: Any) -> None:
        self.put(name, x)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __contains__(self, name: object) -> bool:
        try:
            self.info(name)  # type: ignore[arg-type]
        except (NoSuchNameError, InvalidArgumentError):
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return (entry["name"] for entry in self._entries("", _PAGE))

    def __len__(self) -> int:
        return sum(1 for _ in self._entries("", _PAGE))

    def __bool__(self) -> bool:
        return any(self._entries("", 1))

    def clear(self) -> None:
        for name in self:
            with contextlib.suppress(NoSuchNameError):
                self.delete(name)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Store all of them, or none."""
        self._store(dict(other, **more))

    def info(self, name: str) -> TensorInfo:
        """What is stored under a name, without loading it."""
        checked_name(name)
        first = next(self._entries(name, 1), None)  # a name sorts before all that it is a prefix of
        if first is None or first["name"] != name:
            raise NoSuchNameError(f"there is no stored tensor {show(name)}")
        return TensorInfo._of(first)

    def list(self, prefix: str = "") -> builtins.list[TensorInfo]:
        """Those whose names start with `prefix`, in the order of the names."""
        if prefix != "":
            checked_name(prefix)
        return [TensorInfo._of(entry) for entry in self._entries(prefix, _PAGE)]

    def read(self, name: str, index: Any = None, *, if_match: str | None = None) -> Array:
        """Download it, or just the part at a basic index such as `np.s_[-5:, 3]`."""
        with _looking_up(name):
            query = "" if index is None else "?" + urlencode({"index": _index_text(index)})
            request = calls.Request(_path(name) + query, Body.of([]), wire.SAFETENSORS, "GET", _condition(if_match))
            [array] = calls.decode_tensors(self._send(request))[0].values()
        return array

    def put(self, name: str, x: Any, *, if_match: str | None = None, overwrite: bool = True) -> TensorInfo:
        """Store an array, nested lists or a tensor. It is durable when this returns.

        With `if_match`, the stored version must have that `etag`. Without `overwrite`, there must be none.
        """
        checked_name(name)
        conditions = (*_condition(if_match), *[(b"if-none-match", b"*")] * (not overwrite))
        session = self._session()
        if not isinstance(x, Tensor):
            with naming(show(name)):
                x = to_array(x)
            try:
                return self._put(name, safetensors.encode({"x": x}, {}), wire.SAFETENSORS, conditions)
            except TooLargeError as error:
                if error.limit is None:
                    raise
                session.lower_cap(error.limit)
        if not conditions:
            return self._store({name: x})[name]
        # A program's `store` takes no conditions, so make the tensor resident on the host, and put its ref.
        value, host = _as_value(x, session), session.device("cpu")
        if value.device is not host:
            value = session.emit("to_device", host, x=value, device=host)
        session.sync([value])
        if value.lease is None:  # one element, which lives here
            return self._put(name, safetensors.encode({"x": session.read(value)}, {}), wire.SAFETENSORS, conditions)
        return self._put(name, Body.of([calls.to_json({"ref": value.lease.ref}).encode()]), wire.JSON, conditions)

    def delete(self, name: str, *, if_match: str | None = None) -> None:
        """Remove it. With `if_match`, the stored version must have that `etag`."""
        with _looking_up(name):
            headers = (*_condition(if_match), calls.new_key())
            calls.check(self._send(calls.Request(_path(name), Body.of([]), wire.JSON, "DELETE", headers)))

    def _send(self, request: calls.Request) -> calls.Response:
        return self._session().connection.send(request)

    def _put(self, name: str, body: Body, media: str, conditions: calls.Headers) -> TensorInfo:
        request = calls.Request(_path(name), body, media, "PUT", (*conditions, calls.new_key()))
        return TensorInfo._of(calls.decode_json(self._send(request)))

    def _entries(self, prefix: str, page: int) -> Iterator[dict[str, Any]]:
        query: dict[str, Any] = {"prefix": prefix, "limit": page}
        while True:
            reply = calls.decode_json(self._send(calls.json_request(f"/v1/tensors?{urlencode(query)}")))
            yield from reply["tensors"]
            if reply["next"] is None:
                return
            query["after"] = reply["next"]

    def _store(self, tensors: Mapping[str, Any]) -> dict[str, TensorInfo]:
        session, values, seen = self._session(), {}, set()
        for name, x in tensors.items():
            checked_name(name)
            with naming(show(name)):
                value = _as_value(x, session)
            if value.name in seen:  # a program stores each of its results under one name
                value = session.emit("reshape", value.device, x=value, shape=value.shape)
            seen.add(value.name)
            values[name] = value
        return {entry["name"]: TensorInfo._of(entry) for entry in (session.store(values) if values else ())}


@contextlib.contextmanager
def _looking_up(name: str) -> Iterator[None]:
    checked_name(name)
    try:
        yield
    except NotFoundError:
        raise NoSuchNameError(f"there is no stored tensor {show(name)}") from None


def _as_value(x: Any, session: Session) -> Value:
    """An array is sent from its own memory, since the caller waits until it is stored."""
    host = session.device("cpu")
    if not isinstance(x, RemoteTensor):
        return Value.of(gaps.on_both(np.ndarray.view, to_array(x)), host)
    check_same_service(host, x.device)
    abstract.require_data(x._root._value, x._chain)
    return x._current()


def _path(name: str) -> str:
    return "/v1/tensors/" + quote(name, safe="").replace(".", "%2E")  # httpx would resolve `.` and `..`


def _condition(etag: str | None) -> calls.Headers:
    if etag is None:
        return ()
    if not (isinstance(etag, str) and etag.strip() and etag.isascii() and etag.isprintable()):
        raise InvalidArgumentError(f"if_match is {show(etag)}; use the etag of a TensorInfo")
    return ((b"if-match", etag.strip().encode()),)


def _index_text(index: Any) -> str:
    def number(value: Any) -> str:
        if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
            raise InvalidArgumentError(
                f"read: an index holds integers, slices, ... and None, not {show(value)}; "
                "for any other, index tensors[name]"
            )
        return str(operator.index(value))

    def text(entry: Any) -> str:
        if isinstance(entry, slice):
            return ":".join("" if end is None else number(end) for end in (entry.start, entry.stop, entry.step))
        return "..." if entry is Ellipsis else "None" if entry is None else number(entry)

    return ",".join(map(text, index if isinstance(index, tuple) else (index,))) or "..."
