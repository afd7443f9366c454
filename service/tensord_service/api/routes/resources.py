"""What the routes of stored tensors and of saved programs share: a name in the path, and pages of names."""

from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import unquote_to_bytes

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.types import Receive, Scope, Send

from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.names import name_from_path
from tensord_service.api.codecs.queries import read_query, require_known_options
from tensord_service.api.codecs.responses import json_reply
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import Reply
from tensord_service.state.storage.entries import Entry, SavedProgram
from tensord_service.state.storage.store import Store

DEFAULT_PAGE, MAX_PAGE = 1000, 10_000


class _AnyText(PathConvertor):
    """The convertor `{name:text}`, which matches the rest of a path, whatever it holds."""

    regex = "(?s:.*)"  # line breaks too


register_url_convertor("text", _AnyText())


class Listing:
    """A route that lists a tenant's tensors or programs a page at a time, under the reply's `field`."""

    def __init__(self, field: str, page: Callable[[Store, str, str, str, int], Sequence[Entry | SavedProgram]]) -> None:
        self._field, self._entries = field, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        options = read_query(scope["query_string"])
        require_known_options(options, "prefix", "after", "limit")
        await exchange.reply(await exchange.run_task(partial(self._page, options)))

    def _page(self, options: dict[str, str], context: RequestContext, body: memoryview) -> Reply:
        prefix, after, limit = (
            options.get("prefix", ""),
            options.get("after", ""),
            options.get("limit", str(DEFAULT_PAGE)),
        )
        if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= MAX_PAGE):
            raise InvalidArgumentError(f"limit is {show(limit)}; use 1 to {MAX_PAGE}")
        store, count = context.engine.store, int(limit)
        entries = self._entries(store, context.tenant, prefix, after, count + 1)
        last_name = entries[count - 1].name if len(entries) > count else None
        page = {self._field: [entry.describe() for entry in entries[:count]], "next": last_name}
        return json_reply(context, {**page, "bytes": store.used(context.tenant), "quota": store.quota})


def raw_path(scope: Scope) -> bytes:
    path: bytes = scope["raw_path"].partition(b"?")[0]
    return path


def unquoted(path: bytes) -> str:
    """Decode a path without loss. uvicorn's decoding could give two names that are not UTF-8 the same text."""
    return unquote_to_bytes(path).decode(errors="surrogateescape")


def name_after(prefix: str, scope: Scope) -> str:
    """Return the name that follows this prefix in a request's path."""
    return name_from_path(unquoted(raw_path(scope)).partition(prefix)[2])


def version_headers(etag: str) -> list[tuple[bytes, bytes]]:
    return [(b"etag", etag.encode()), (b"vary", b"accept, authorization"), (b"cache-control", b"private")]
