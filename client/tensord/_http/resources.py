"""What stored tensors and saved programs share: a name in a path, conditions on its version, and pages of names."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from tensord._http import calls
from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError, NotFoundError, show
from tensord.spec.names import name_to_path, validate_name
from tensord.spec.wire.raw import Body

if TYPE_CHECKING:
    from tensord._http.connections import Connection

PAGE = 1000


class NoSuchNameError(NotFoundError, KeyError):
    """Nothing is stored under this name."""


class Named:
    """The names under `/v1/{_kind}`."""

    _kind: str
    _noun: str
    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping's own would load every value

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __contains__(self, name: object) -> bool:
        try:
            return self._entry(name) is not None  # type: ignore[arg-type]
        except InvalidArgumentError:
            return False

    def __iter__(self) -> Iterator[str]:
        return (entry["name"] for entry in self._entries())

    def __len__(self) -> int:
        return sum(1 for _ in self._entries())

    def __bool__(self) -> bool:
        return any(self._entries("", 1))

    def delete(self, name: str, *, if_match: str | None = None) -> None:
        """Remove it. With `if_match`, the stored version must have that `etag`."""
        with self._looking_up(name):
            headers = (*conditions(if_match), calls.new_key())
            calls.check(self._send(calls.Request(self._path(name), Body.from_chunks([]), wire.JSON, "DELETE", headers)))

    def _send(self, request: calls.Request) -> calls.Response:
        return self._connection.send(request)

    def _put(self, name: str, body: Body, media: str, headers: calls.Headers) -> dict[str, Any]:
        request = calls.Request(self._path(name), body, media, "PUT", (*headers, calls.new_key()))
        return calls.decode_json(self._send(request))

    def _entry(self, name: str) -> dict[str, Any] | None:
        first = next(self._entries(validate_name(name, self._noun), 1), None)  # a name sorts before all that it begins
        return first if first and first["name"] == name else None

    def _entries(self, prefix: str = "", page: int | None = None) -> Iterator[dict[str, Any]]:
        query: dict[str, Any] = {"prefix": prefix, "limit": page or PAGE}
        while True:
            reply = calls.decode_json(self._send(calls.json_request(f"/v1/{self._kind}?{urlencode(query)}")))
            yield from reply[self._kind]
            if reply["next"] is None:
                return
            query["after"] = reply["next"]

    def _path(self, name: str) -> str:
        return f"/v1/{self._kind}/{name_to_path(name)}"

    def _missing(self, name: str) -> NoSuchNameError:
        return NoSuchNameError(f"there is no {self._noun} {show(name)}")

    @contextlib.contextmanager
    def _looking_up(self, name: str) -> Iterator[None]:
        validate_name(name, self._noun)
        try:
            yield
        except NotFoundError:
            raise self._missing(name) from None


def conditions(etag: str | None, overwrite: bool = True) -> calls.Headers:
    if etag is not None and not (isinstance(etag, str) and etag.strip() and etag.isascii() and etag.isprintable()):
        raise InvalidArgumentError(f"if_match is {show(etag)}; use an etag that the service gave")
    match = () if etag is None else ((b"if-match", etag.strip().encode()),)
    return match if overwrite else (*match, (b"if-none-match", b"*"))
