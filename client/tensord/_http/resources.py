"""The REST operations that named tensors and saved programs share: list, look up, put and delete, with ETags."""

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


class ResourceCollection:
    """The resources under `/v1/{_kind}`, as a collection of names. Error messages call each one a `_noun`."""

    _kind: str
    _noun: str
    __eq__, __hash__ = object.__eq__, object.__hash__  # Mapping's equality would load every value.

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
        """Delete what is stored under a name. With `if_match`, the stored version must have that `etag`."""
        with self._lookup(name):
            headers = (*precondition_headers(if_match), calls.idempotency_header())
            request = calls.Request(self._path(name), Body.from_chunks([]), wire.JSON, "DELETE", headers)
            calls.raise_for_status(self._connection.send(request))

    def _upload(self, method: str, target: str, body: Body, media: str, headers: calls.Headers) -> dict[str, Any]:
        """Send a write that takes effect once, however often it is retried, and return the entry in its reply."""
        request = calls.Request(target, body, media, method, (*headers, calls.idempotency_header()))
        return calls.decode_json(self._connection.send(request))

    def _entry(self, name: str) -> dict[str, Any] | None:
        """Return the listing's entry for a name, or None if the name does not exist."""
        # A name sorts before every longer name that starts with it.
        first = next(self._entries(validate_name(name, self._noun), 1), None)
        return first if first and first["name"] == name else None

    def _entries(self, prefix: str = "", page_size: int | None = None) -> Iterator[dict[str, Any]]:
        """Yield the entries whose names start with `prefix`, requesting one page at a time."""
        query: dict[str, Any] = {"prefix": prefix, "limit": page_size or PAGE}
        while True:
            reply = self._connection.send_json(f"/v1/{self._kind}?{urlencode(query)}")
            yield from reply[self._kind]
            if reply["next"] is None:
                return
            query["after"] = reply["next"]

    def _path(self, name: str) -> str:
        return f"/v1/{self._kind}/{name_to_path(name)}"

    def _not_found(self, name: str) -> NoSuchNameError:
        return NoSuchNameError(f"there is no {self._noun} {show(name)}")

    @contextlib.contextmanager
    def _lookup(self, name: str) -> Iterator[None]:
        """Validate a name, and turn a 404 inside the block into an error that is also a `KeyError`."""
        validate_name(name, self._noun)
        try:
            yield
        except NotFoundError:
            raise self._not_found(name) from None


def precondition_headers(etag: str | None, overwrite: bool = True) -> calls.Headers:
    """Return the headers that make a request conditional on an ETag, or on the name not existing yet."""
    if etag is not None and not (isinstance(etag, str) and etag.strip() and etag.isascii() and etag.isprintable()):
        raise InvalidArgumentError(f"if_match is {show(etag)}; use an etag that the service gave")
    match = () if etag is None else ((b"if-match", etag.strip().encode()),)
    return match if overwrite else (*match, (b"if-none-match", b"*"))
