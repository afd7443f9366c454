"""Send a request to the service, again if need be, and read the reply into one buffer."""

import abc
import asyncio
import contextlib
import functools
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeAlias

import httpx
import socksio

from tensord._http import parts, proxies
from tensord._http.calls import Request, Response, error_in
from tensord._http.retries import BAD_GATEWAY, LATER, Policy
from tensord._http.sockets import AsyncioSocket, BlockingSocket, finish
from tensord._http.transport import DirectStream, DirectTransport
from tensord.spec.buffers import BufferPool
from tensord.spec.errors import (
    ConnectionFailedError,
    InvalidArgumentError,
    QuotaError,
    RefExpiredError,
    RefLostError,
    ServiceError,
    TensordError,
    show,
)
from tensord.spec.wire.raw import Body

Progress: TypeAlias = Callable[[str, int, int | None], None]

POOL_BYTES = 256 << 20
_CONNECT_SECONDS = 10.0
_RELEASE_SECONDS = 3.0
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

    def __init__(self, status: int, headers: dict[bytes, bytes], pool: BufferPool, progress: Progress | None) -> None:
        self._status, self._headers, self._progress = status, headers, progress
        is_sized = b"content-length" in headers and not headers.keys() & {b"content-encoding", b"transfer-encoding"}
        self.size = int(headers[b"content-length"]) if is_sized else None
        self._buffer = bytearray() if self.size is None else pool.take(self.size).data
        self._filled = 0

    def add(self, chunk: bytes) -> None:
        self._buffer[self._filled : self._filled + len(chunk)] = chunk
        self._advance(len(chunk))

    async def read(self, stream: DirectStream) -> None:
        """Have the socket fill the buffer. A reply that a proxy has compressed or chunked is decoded by httpx."""
        if self.size is None:
            async for chunk in httpx.Response(self._status, headers=stream.headers, stream=stream).aiter_bytes():
                self.add(chunk)
        while self._filled < (self.size or 0):
            self._advance(await stream.read_into(memoryview(self._buffer)[self._filled : self._filled + _PIECE]))

    def _advance(self, count: int) -> None:
        self._filled += count
        if self._progress:
            self._progress("download", self._filled, self.size)

    def result(self) -> Response:
        return Response(self._status, self._headers, memoryview(self._buffer)[: self._filled])


class _Endpoint(abc.ABC):
    """Requests take the direct transport. Only proxies and passwords in the URL take httpx's own."""

    # Where the service is short of room: frees what it can, and gives whether anything was freed since that time.
    make_room: Callable[[float], bool] | None = None
    _socket_kind: type[BlockingSocket]

    def __init__(
        self,
        url: str,
        api_key: str,
        timeout: float | None,
        retries: int,
        deadline: float | None,
        may_proxy: bool = True,
    ) -> None:
        self._policy = Policy(retries, deadline)
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
            if base.scheme not in ("http", "https") or not base.host or base.query or (base.port or 0) > 65535:
                raise httpx.InvalidURL(url)
        except httpx.InvalidURL:
            raise InvalidArgumentError(f"{show(url)} is not a service's URL, such as http://127.0.0.1:8470") from None
        if not (api_key.isascii() and api_key.isprintable()):
            raise InvalidArgumentError("the API key holds a line break, or a character that is not ASCII")
        if timeout is not None and not 0 < timeout < 1e9:
            raise InvalidArgumentError(f"timeout is {timeout}; use a positive number of seconds, or None")
        self._base, self._pool, self._closed = base, BufferPool(POOL_BYTES), False
        self._url = functools.lru_cache(maxsize=256)(functools.partial(_join, base))
        self._timeout = httpx.Timeout(timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS), pool=None)
        self._headers = [(b"host", base.netloc)]
        if api_key:
            self._headers.append((b"authorization", f"Bearer {api_key.strip()}".encode()))

        self._body_limit = sys.maxsize  # lowered when a proxy refuses a body
        self._proxy = proxies.proxy_for(base) if may_proxy else None
        self._place = f"{base.scheme}://{base.netloc.decode()}"
        if self._proxy:
            self._place += f" through {proxies.describe(self._proxy)}"
        self._direct = None if base.userinfo or self._proxy else DirectTransport(base, self._socket_kind)
        self._client: Any = None if self._direct else self._open_client()

    def _retire(self) -> None:
        self._closed = True
        self._pool.close()
        if self._direct:
            self._direct.close()

    @abc.abstractmethod
    def _open_client(self) -> Any: ...

    @abc.abstractmethod
    async def _exchange_through_httpx(self, request: httpx.Request, progress: Progress | None) -> Response: ...

    @abc.abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    async def _deliver(self, request: Request, progress: Progress | None) -> Response:
        """Send a request whole, or in parts once a proxy has refused a body of its size."""
        began, may_start_again = time.monotonic(), True
        while True:
            limit = self._body_limit
            if is_in_parts := request.body.size > limit:
                response = await self._send_in_parts(request, limit, progress, began)
            else:
                response = await self._persist(request, progress, began)
            if response.status < 400:
                return response

            if _is_proxy_refusal(response):
                self._body_limit = min(self._body_limit, parts.limit_below(min(request.body.size, limit)))
            elif is_in_parts and may_start_again and isinstance(error_in(response), RefLostError | RefExpiredError):
                may_start_again = False  # the service may have restarted between two parts
            elif _is_foreign(response) and (self._proxy or response.status in BAD_GATEWAY):
                raise self._proxy_failure(response)
            else:
                return response

    async def _send_in_parts(self, request: Request, limit: int, progress: Progress | None, began: float) -> Response:
        """Return the reply to the request, or to the first part that was refused."""

        def show_download(direction: str, done: int, size: int | None) -> None:
            if progress and direction == "download":
                progress(direction, done, size)

        refs, sent = [], 0
        try:
            for part in parts.split(request.body, limit):
                response = await self._persist(parts.upload_request(part), None, began)
                if response.status >= 400:
                    return response
                refs.append(parts.ref_in(response))
                sent += len(part)
                if progress:
                    progress("upload", sent, request.body.size)

            response = await self._persist(parts.joining_request(request, refs), show_download, began)
            if _is_proxy_refusal(response):  # smaller parts would only make their list longer
                raise parts.refused(request.body.size)
            return response
        finally:
            if refs:
                await self._release(refs)

    async def _release(self, refs: list[str]) -> None:
        """Try once, and briefly. If that fails, the leases run out by themselves."""
        with contextlib.suppress(TensordError, httpx.RequestError, socksio.SOCKSError):
            await self._exchange(parts.release_request(refs), None, time.monotonic(), httpx.Timeout(_RELEASE_SECONDS))

    async def _persist(self, request: Request, progress: Progress | None, began: float) -> Response:
        policy, tries, has_made_room = self._policy, 0, False
        while True:
            try:
                response = await self._exchange(request, progress, began, self._timeout)
            except httpx.RequestError as error:
                if (wait := policy.wait_after_break(error, tries := tries + 1, began)) is None:
                    raise self._failure(error, tries) from error
            except socksio.SOCKSError as error:  # httpx lets these through
                raise ConnectionFailedError(f"cannot reach {self._place}: the proxy does not speak SOCKS5") from error
            else:
                policy.was_reached = True
                if response.status < 400:
                    return response
                is_full = response.status in LATER or isinstance(error_in(response), QuotaError)
                if is_full and not has_made_room and self.make_room and self.make_room(began):
                    has_made_room = True
                    continue
                if (wait := policy.wait_after_refusal(response, tries := tries + 1, began)) is None:
                    return response
            await self._sleep(wait)

    async def _exchange(
        self, request: Request, progress: Progress | None, began: float, timeout: httpx.Timeout
    ) -> Response:
        if self._closed:
            raise ConnectionFailedError("this connection is closed")
        media, size = request.media.encode(), b"%d" % request.body.size
        headers = [*self._headers, (b"content-type", media), (b"accept", media), (b"content-length", size)]
        headers += request.headers
        if self._policy.deadline is not None:
            headers.append((b"tensord-deadline", b"%.6f" % max(self._policy.seconds_left(began), 1e-6)))
        url, upload = (
            self._url(request.target),
            _Upload(request.body, _PIECE if self._direct else _STOCK_PIECE, progress),
        )

        if self._direct is None:
            options = {"timeout": timeout.as_dict()}
            stock = httpx.Request(request.method, url, headers=headers, stream=upload, extensions=options)
            return await self._exchange_through_httpx(stock, progress)

        lines = b"".join([b"%b: %b\r\n" % header for header in headers])
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method.encode(), url.raw_path, lines)
        stream = await self._direct.exchange(head, upload, timeout)
        try:
            await (download := _Download(stream.status, dict(stream.headers), self._pool, progress)).read(stream)
        finally:
            stream.release()
        return download.result()

    def _start_download(self, response: httpx.Response, progress: Progress | None) -> _Download:
        headers = {name.lower(): value for name, value in response.headers.raw}
        return _Download(response.status_code, headers, self._pool, progress)

    def _failure(self, error: httpx.RequestError, tries: int) -> ConnectionFailedError:
        place = self._place
        reason = f"{error}" + f"; tried {tries} times" * (tries > 1)
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            advice = self._proxy_advice if self._proxy else "is `tensord serve` running there?"
            return ConnectionFailedError(f"cannot reach {place}; {advice} ({reason})")
        if isinstance(error, httpx.TimeoutException):
            return ConnectionFailedError(
                f"{place} was silent for {self._timeout.read} s; raise `timeout` to wait longer"
            )
        return ConnectionFailedError(f"the connection to {place} broke: {reason}")

    def _proxy_failure(self, response: Response) -> ServiceError:
        causes = {
            502: "a proxy cannot reach the service; is `tensord serve` running behind it?",
            504: "a proxy gave up waiting for the service; raise its timeout, which in nginx is proxy_read_timeout",
        }
        advice = causes.get(response.status, self._proxy_advice)
        text = show(str(response.body[:200], errors="replace"))
        error = ServiceError(f"the reply from {self._place} is HTTP {response.status} ({text}): {advice}")
        error.status = response.status
        return error

    @property
    def _proxy_advice(self) -> str:
        return f"check the URL and the proxy, or add {self._base.host} to NO_PROXY"


def _is_foreign(response: Response) -> bool:
    """Whether something other than the service wrote this error reply."""
    if response.status == 503 and response.headers.get(b"content-type") == b"application/json":  # from /readyz
        return False
    return type(error_in(response)) is ServiceError and response.status != ServiceError.status


def _is_proxy_refusal(response: Response) -> bool:
    return response.status == 413 and _is_foreign(response)


def _join(base: httpx.URL, target: str) -> httpx.URL:
    return base.copy_with(raw_path=base.raw_path.rstrip(b"/") + target.encode())


class Connection(_Endpoint):
    progress: Progress | None = None  # for the requests that bring none of their own
    _socket_kind = BlockingSocket

    def _open_client(self) -> httpx.Client:
        return httpx.Client(transport=httpx.HTTPTransport(proxy=self._proxy))

    def send(self, request: Request, progress: Progress | None = None) -> Response:
        return finish(self._deliver(request, progress or self.progress))

    async def _exchange_through_httpx(self, request: httpx.Request, progress: Progress | None) -> Response:
        with contextlib.closing(self._client.send(request, stream=True)) as response:
            download = self._start_download(response, progress)
            for chunk in response.iter_bytes():
                download.add(chunk)
            return download.result()

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        self._retire()
        if self._client:
            self._client.close()


class AsyncConnection(_Endpoint):
    _socket_kind = AsyncioSocket

    def _open_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(proxy=self._proxy))

    async def send(self, request: Request) -> Response:
        return await self._deliver(request, None)

    async def _exchange_through_httpx(self, request: httpx.Request, progress: Progress | None) -> Response:
        async with contextlib.aclosing(await self._client.send(request, stream=True)) as response:
            download = self._start_download(response, progress)
            async for chunk in response.aiter_bytes():
                download.add(chunk)
            return download.result()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def aclose(self) -> None:
        self._retire()
        if self._client:
            await self._client.aclose()
