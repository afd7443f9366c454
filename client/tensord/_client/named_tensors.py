"""The tensors that a service stores under names."""

import builtins
import contextlib
import operator
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlencode

import numpy as np

from tensord._arrays.conversion import to_array
from tensord._arrays.lists import SEQUENCES, first_tensor
from tensord._http import calls
from tensord._http.resources import NoSuchNameError, ResourceCollection, precondition_headers
from tensord._lazy import placeholders
from tensord._lazy.graph import Value
from tensord._lazy.session import Session
from tensord._lazy.tensor import RemoteTensor, check_same_service, to_remote
from tensord._tables.frames import column_names
from tensord.spec import dtypes, missing, wire
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import InvalidArgumentError, NotFoundError, TooLargeError, error_prefix, show
from tensord.spec.names import validate_name
from tensord.spec.tensor import Tensor
from tensord.spec.wire import safetensors
from tensord.spec.wire.raw import Body

if TYPE_CHECKING:
    from tensord._http.connections import Connection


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
    def _from_json(cls, entry: Mapping[str, Any]) -> Self:
        dtype, shape, modified = dtypes.from_name(entry["dtype"]), tuple(entry["shape"]), entry["modified"]
        masked = entry.get("masked", False)
        return cls(entry["name"], dtype, shape, entry["bytes"], entry["etag"], datetime.fromisoformat(modified), masked)


class StoredTensors(ResourceCollection, MutableMapping[str, Any]):
    """`service.tensors`: the tenant's named tensors, which outlive the connection and a restart."""

    _kind, _noun = "tensors", "stored tensor"

    def __init__(self, connection: "Connection", session: Callable[[], Session], device: str) -> None:
        super().__init__(connection)
        self._session, self._device = session, device

    def __getitem__(self, name: str) -> Tensor:
        """Return the current version as a tensor on the service. Writing to it does not change what is stored.

        It is read from disk only when it is used, and only in part if it is sliced.
        """
        session = self._session()
        with self._lookup(name):
            return RemoteTensor(session.load([name], session.device(self._device))[0], is_array=True)

    def __setitem__(self, name: str, x: Any) -> None:
        self.put(name, x)

    def clear(self) -> None:
        for name in self:
            with contextlib.suppress(NoSuchNameError):
                self.delete(name)

    def update(self, other: Any = (), /, **named: Any) -> None:
        """Store several tensors atomically: either all of them are stored, or none."""
        self._store(dict(other, **named))

    def info(self, name: str) -> TensorInfo:
        """Describe the tensor that is stored under a name, without loading it."""
        if (entry := self._entry(name)) is None:
            raise self._not_found(name)
        return TensorInfo._from_json(entry)

    def list(self, prefix: str = "") -> builtins.list[TensorInfo]:
        """Describe the tensors whose names start with `prefix`, sorted by name."""
        if prefix != "":
            validate_name(prefix)
        return [TensorInfo._from_json(entry) for entry in self._entries(prefix)]

    def read(self, name: str, index: Any = None, *, if_match: str | None = None) -> Array:
        """Download a stored tensor, or only the part at a basic index such as `np.s_[-5:, 3]`."""
        with self._lookup(name):
            query = "" if index is None else "?" + urlencode({"index": _index_text(index)})
            request = calls.Request(
                self._path(name) + query, Body.from_chunks([]), wire.SAFETENSORS, "GET", precondition_headers(if_match)
            )
            [array] = calls.decode_tensors(self._connection.send(request))[0].values()
        return array

    def put(self, name: str, x: Any, *, if_match: str | None = None, overwrite: bool = True) -> TensorInfo:
        """Store an array, nested lists or a tensor. It is durable when this returns.

        With `if_match`, the stored version must have that `etag`. With `overwrite=False`, the name must not exist yet.
        """
        validate_name(name)
        return self._write("PUT", name, x, precondition_headers(if_match, overwrite))

    def append(self, name: str, rows: Any, *, if_match: str | None = None) -> TensorInfo:
        """Add rows to the end of a stored tensor, along dim 0. They are all stored, durably, or none is.

        `rows` is an array, nested lists, a data frame or a tensor, with the stored shape in every other dim. It is cast
        to the stored dtype, and a value that this would change is an error. Only the floats in lists may be rounded.
        If the tensor was stored from a frame or a table, a frame's columns are matched by name.
        """
        validate_name(name)
        is_untyped = isinstance(rows, SEQUENCES) and first_tensor(rows) is None
        try:
            return self._write("POST", name, rows, precondition_headers(if_match), "?round=true" * is_untyped)
        except NotFoundError as error:
            if name in self:  # It is the rows that are gone.
                raise
            raise NoSuchNameError(error.detail) from None

    def _write(self, method: str, name: str, x: Any, headers: calls.Headers, query: str = "") -> TensorInfo:
        """Send a PUT or a POST whose body is `x`, or a ref to it if it is on the service or is too large for a body."""
        session = self._session()

        def send(body: Body, media: str = wire.SAFETENSORS) -> TensorInfo:
            return TensorInfo._from_json(self._upload(method, self._path(name) + query, body, media, headers))

        if first_tensor(x) is None:
            with error_prefix(show(name)):
                x, columns = to_array(x), column_names(x)
            try:
                return send(safetensors.encode({"x": x}, {"columns": columns} if columns else {}))
            except TooLargeError as error:
                if error.limit is None:
                    raise
                session.sender.lower_body_limit(error.limit)  # Go on to store it in several requests.

        if method == "PUT" and not headers:
            return self._store({name: x})[name]

        # A program's `store` cannot append or take preconditions, so keep the tensor on the CPU, and send its ref.
        value, host = _as_value(x, session), session.device("cpu")
        if value.device is not host:
            value = session.emit("to_device", host, x=value, device=host)
        session.sync([value])
        if value.lease is None:  # A single element is held only on the client.
            return send(safetensors.encode({"x": session.read(value)}, {}))
        return send(Body.from_chunks([calls.to_json({"ref": value.lease.ref}).encode()]), wire.JSON)

    def _store(self, tensors: Mapping[str, Any]) -> dict[str, TensorInfo]:
        """Store tensors through one program, whose uploads can be split if they are too large for one request."""
        session, values, seen = self._session(), {}, set()
        for name, x in tensors.items():
            validate_name(name)
            with error_prefix(show(name)):
                value = _as_value(x, session)
            if value.name in seen:  # A program can store each of its results under only one name.
                value = session.emit("reshape", value.device, x=value, shape=value.shape)
            seen.add(value.name)
            values[name] = value
        return {entry["name"]: TensorInfo._from_json(entry) for entry in (session.store(values) if values else ())}


def _as_value(x: Any, session: Session) -> Value:
    """Return the value to store for `x`. An array is not copied, since the caller waits until it is stored."""
    host = session.device("cpu")
    if isinstance(x, SEQUENCES) and first_tensor(x) is not None:
        x = to_remote(x, host)
    if not isinstance(x, RemoteTensor):
        return Value.from_array(missing.rearrange(np.ndarray.view, to_array(x)), host)
    check_same_service(host, x.device)
    placeholders.require_data(x._root._value, x._chain)
    return x._current_value()


def _index_text(index: Any) -> str:
    """Format a basic index as the `index` query parameter, such as `-5:,3`."""

    def integer_text(value: Any) -> str:
        if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
            raise InvalidArgumentError(
                f"read: an index holds integers, slices, ... and None, not {show(value)}; "
                "for any other, index tensors[name]"
            )
        return str(operator.index(value))

    def entry_text(entry: Any) -> str:
        if isinstance(entry, slice):
            return ":".join("" if end is None else integer_text(end) for end in (entry.start, entry.stop, entry.step))
        if entry is Ellipsis:
            return "..."
        return "None" if entry is None else integer_text(entry)

    return ",".join(map(entry_text, index if isinstance(index, tuple) else (index,))) or "..."
