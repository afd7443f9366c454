"""Send a request through httpx, and read the reply into one buffer."""

import functools
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeAlias

import httpx

from tensord._client.calls import Request, Response
from tensord._client.transport import DirectStream, DirectTransport
from tensord.spec import wire
from tensord.spec.buffers import BufferPool
from tensord.spec.errors import ConnectionFailedError, InvalidArgumentError, show
from tensord.spec.wire.raw import Body

Progress: TypeAlias = Callable[[str, int, int | None], None]

POOL_BYTES = 256 << 20
_CONNECT_SECONDS = 10.0
_PIECE = 4 << 20
_STOCK_PIECE = 256 << 10  # the stock transport copies what it sends, so keep that in the cache


class _Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, body: Body, piece: int, progress: Progress | None = None) -> None:
        self._body, self._piece, self._progress = body, piece, progress

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        for chunk in self._body.chunks:
            for begin in range(0, len(chunk), self._piece):
                piece = chunk[begin : begin + self._piece]
                yield piece  # type: ignore[misc]  # every transport takes a memoryview as well
                if self._progress:
                    self._progress("upload", sent := sent + len(piece), self._body.size)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


class _Download:
    """One buffer for a reply. Behind a proxy that hides its length, the buffer grows."""

    def __init__(self, response: httpx.Response, pool: BufferPool, progress: Progress | None = None) -> None:
        self._response, self._progress = response, progress
        headers = dict(response.headers.items())
        self._timing = headers.get("server-timing", "")
        is_sized = "content-length" in headers and not headers.keys() & {"content-encoding", "transfer-encoding"}
        self.size = int(headers["content-length"]) if is_sized else None
        self._buffer = bytearray() if self.size is None else pool.take(self.size).data
        self._filled = 0

    def add(self, chunk: bytes) -> None:
        self._buffer[self._filled : self._filled + len(chunk)] = chunk
        self._advance(len(chunk))

    def read_from(self, stream: DirectStream) -> None:
        while self._filled < len(self._buffer):
            self._advance(stream.read_into(memoryview(self._buffer)[self._filled : self._filled + _PIECE]))

    def _advance(self, count: int) -> None:
        self._filled += count
        if self._progress:
            self._progress("download", self._filled, self.size)

    def finish(self) -> Response:
        return Response(self._response.status_code, self._timing, memoryview(self._buffer)[: self._filled])


class _Endpoint:
    def __init__(self, url: str, api_key: str, timeout: float | None) -> None:
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
            if base.scheme not in ("http", "https") or not base.host or base.query or (base.port or 0) > 65535:
                raise httpx.InvalidURL(url)
        except httpx.InvalidURL:
            raise InvalidArgumentError(f"{show(url)} is not a service's URL, such as http://127.0.0.1:8470") from None
        if not (api_key.isascii() and api_key.isprintable()):
            raise InvalidArgumentError("the API key holds a line break, or a character that is not ASCII")
        if timeout is not None and not timeout > 0:
            raise InvalidArgumentError(f"timeout is {timeout}; use a positive number of seconds, or None")
        self._base, self._pool, self._closed = base, BufferPool(POOL_BYTES), False
        self._timeout = httpx.Timeout(timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS), pool=None)
        self._extensions = {"timeout": self._timeout.as_dict()}
        media = wire.SAFETENSORS.encode()
        self._headers = [(b"host", base.netloc), (b"content-type", media), (b"accept", media)]
        if api_key:
            self._headers.append((b"authorization", f"Bearer {api_key.strip()}".encode()))

    def _build(self, request: Request, stream: _Upload) -> httpx.Request:
        if self._closed:
            raise ConnectionFailedError("this connection is closed")
        headers = [*self._headers, (b"content-length", b"%d" % request.body.size)]
        url = _join(self._base, request.target)
        return httpx.Request("POST", url, headers=headers, stream=stream, extensions=self._extensions)

    def _failure(self, error: httpx.RequestError) -> ConnectionFailedError:
        place = f"{self._base.scheme}://{self._base.netloc.decode()}"
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            return ConnectionFailedError(f"cannot reach {place}; is `tensord serve` running there? ({error})")
        if isinstance(error, httpx.TimeoutException):
            return ConnectionFailedError(
                f"{place} was silent for {self._timeout.read} s; raise `timeout` to wait longer"
            )
        return ConnectionFailedError(f"the connection to {place} broke: {error}")


@functools.lru_cache(maxsize=256)
def _join(base: httpx.URL, target: str) -> httpx.URL:
    return base.copy_with(raw_path=base.raw_path.rstrip(b"/") + target.encode())


class Connection(_Endpoint):
    """Plain HTTP takes the direct transport. TLS, proxies and passwords in the URL take httpx's own."""

    def __init__(self, url: str, api_key: str, timeout: float | None, *, may_proxy: bool) -> None:
        super().__init__(url, api_key, timeout)
        base = self._base
        has_proxy = may_proxy and urllib.request.getproxies().keys() & {"http", "all"}
        self._sender: DirectTransport | httpx.Client
        self._send: Callable[[httpx.Request], httpx.Response]
        if base.scheme == "https" or base.userinfo or (has_proxy and not urllib.request.proxy_bypass(base.host)):
            self._sender = httpx.Client()
            self._send, self._piece = functools.partial(self._sender.send, stream=True), _STOCK_PIECE
        else:  # with no cookies, redirects or hooks to handle, httpx.Client would only add its cost
            self._sender = DirectTransport(base.host, base.port or 80)
            self._send, self._piece = self._sender.handle_request, _PIECE

    def post(self, request: Request, progress: Progress | None) -> Response:
        try:
            response = self._send(self._build(request, _Upload(request.body, self._piece, progress)))
            try:
                download = _Download(response, self._pool, progress)
                if isinstance(response.stream, DirectStream) and download.size is not None:
                    download.read_from(response.stream)
                else:
                    for chunk in response.iter_bytes():
                        download.add(chunk)
                return download.finish()
            finally:
                response.close()
        except httpx.RequestError as error:
            raise self._failure(error) from error

    def close(self) -> None:
        self._closed = True
        self._sender.close()
        self._pool.close()


class AsyncConnection(_Endpoint):
    def __init__(self, url: str, api_key: str, timeout: float | None) -> None:
        super().__init__(url, api_key, timeout)
        self._client = httpx.AsyncClient()

    async def post(self, request: Request) -> Response:
        try:
            response = await self._client.send(self._build(request, _Upload(request.body, _STOCK_PIECE)), stream=True)
            try:
                download = _Download(response, self._pool)
                async for chunk in response.aiter_bytes():
                    download.add(chunk)
                return download.finish()
            finally:
                await response.aclose()
        except httpx.RequestError as error:
            raise self._failure(error) from error

    async def aclose(self) -> None:
        self._closed = True
        await self._client.aclose()
        self._pool.close()
