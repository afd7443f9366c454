"""What the routes of stored tensors and of saved programs share: a name in the path, and pages of names."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote_to_bytes

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.names import name_from_path
from tensord.spec.wire.raw import Body
from tensord_service.api.codecs.op_requests import read_options
from tensord_service.api.codecs.responses import content_type
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import Reply
from tensord_service.state.storage.entries import Entry, SavedProgram
from tensord_service.state.storage.store import Store

PAGE, MAX_PAGE = 1000, 10_000
JSON = content_type(wire.JSON)


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # line breaks too


register_url_convertor("text", _AnyText())


class Listing:
    def __init__(self, field: str, page: Callable[[Store, str, str, str, int], Sequence[Entry | SavedProgram]]) -> None:
        self._field, self._entries = field, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        options = only(read_options(scope["query_string"]), "prefix", "after", "limit")
        await exchange.reply(await exchange.perform(partial(self._page, options)))

    def _page(self, options: dict[str, str], context: RequestContext, body: memoryview) -> Reply:
        prefix, after, limit = options.get("prefix", ""), options.get("after", ""), options.get("limit", str(PAGE))
        if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= MAX_PAGE):
            raise InvalidArgumentError(f"limit is {show(limit)}; use 1 to {MAX_PAGE}")
        store, count = context.engine.store, int(limit)
        entries = self._entries(store, context.tenant, prefix, after, count + 1)
        following = entries[count - 1].name if len(entries) > count else None
        listed = {self._field: [entry.describe() for entry in entries[:count]], "next": following}
        return json_reply(context, {**listed, "bytes": store.used(context.tenant), "quota": store.quota})


def json_reply(context: RequestContext, document: Any, *headers: tuple[bytes, bytes], status: int = 200) -> Reply:
    """Return a document as a reply, once there is room for that."""
    body = json_body(document)
    context.reserve({context.engine.host: body.size})
    return Reply(body, [JSON, *headers], status)


def raw_path(scope: Scope) -> bytes:
    path: bytes = scope["raw_path"].partition(b"?")[0]
    return path


def unquoted(path: bytes) -> str:
    """The server's own decoding would give two names that are not UTF-8 the same text."""
    return unquote_to_bytes(path).decode(errors="surrogateescape")


def name_after(prefix: str, scope: Scope) -> str:
    return name_from_path(unquoted(raw_path(scope)).partition(prefix)[2])


def version_headers(etag: str) -> list[tuple[bytes, bytes]]:
    return [(b"etag", etag.encode()), (b"vary", b"accept, authorization"), (b"cache-control", b"private")]


def only(options: dict[str, str], *known: str) -> dict[str, str]:
    if unknown := options.keys() - known:
        raise InvalidArgumentError(f"the query has no {show(min(unknown))}; it takes {', '.join(known) or 'nothing'}")
    return options


def json_body(document: Any) -> Body:
    return Body.from_chunks([json.dumps(document, separators=(",", ":"), default=str).encode()])
