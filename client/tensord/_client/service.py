"""A service as its callers see it. httpx loads on the first connection: `import tensord` needs no web package."""

import contextlib
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

from tensord._client.named_tensors import StoredTensors
from tensord._client.saved_programs import SavedPrograms
from tensord._http import calls
from tensord._http.calls import Modes, Reply
from tensord._lazy import scopes
from tensord._lazy.session import Device, Session
from tensord._lazy.tensor import check_same_service
from tensord.spec.errors import InvalidArgumentError, show

DEFAULT_URL = "http://127.0.0.1:8470"
DEFAULT_TIMEOUT = 300.0
DEFAULT_RETRIES = 10  # their waits add up to 15 seconds, which rides out a restart
_VARIABLES = ("TENSORD_URL", "TENSORD_API_KEY", "TENSORD_DEVICE", "TENSORD_EAGER")

_entered: ContextVar[tuple["Service", ...]] = ContextVar("services of with blocks", default=())
_entered_anywhere: list["Service"] = []
_from_environment: dict[tuple[str | None, ...], "Service"] = {}


class _Base:
    url: str
    device: str

    def _configure(self, url: str | None, api_key: str | None, device: str | None) -> str:
        self.url = url or os.environ.get("TENSORD_URL") or DEFAULT_URL
        self.device = device or os.environ.get("TENSORD_DEVICE") or "cpu"
        return os.environ.get("TENSORD_API_KEY", "") if api_key is None else api_key


class Service(_Base):
    """A connection to a service, from `connect` or `embedded`. Threads may share it.

    Inside its `with` block, new tensors go to it.
    """

    def __init__(
        self,
        url: str | None,
        *,
        api_key: str | None,
        device: str | None,
        timeout: float | None,
        eager: bool | None = None,
        retries: int = DEFAULT_RETRIES,
        deadline: float | None = None,
        _may_proxy: bool = True,
    ) -> None:
        from tensord._http.connections import Connection

        key = self._configure(url, api_key, device)
        self._connection = Connection(self.url, key, timeout, retries, deadline, may_proxy=_may_proxy)
        self._cleanup = contextlib.ExitStack()
        is_eager = os.environ.get("TENSORD_EAGER", "").lower() not in ("", "0", "false") if eager is None else eager
        aside = partial(Connection, self.url, key, may_proxy=_may_proxy)
        self._new_session = partial(Session, self._connection, aside, eager=is_eager)
        self._sessions = {os.getpid(): self._new_session()}

    def _session(self) -> Session:
        """A forked child starts its own, and leaves its parent's tensors alone."""
        process = os.getpid()
        return self._sessions.get(process) or self._sessions.setdefault(process, self._new_session())

    @property
    def tensors(self) -> StoredTensors:
        """The tensors that the service stores under names."""
        return StoredTensors(self._connection, self._session, self.device)

    @property
    def programs(self) -> SavedPrograms:
        """The programs that the service keeps under names."""
        return SavedPrograms(self._connection, self._session)

    def call(self, op: str, /, *, device: str | None = None, **arguments: Any) -> Any:
        """Run one op in one request.

        A tensor may be a NumPy array, nested lists, or a CPU array that speaks DLPack. One result comes back as a
        writable NumPy array, and several as a named tuple of them.
        """
        return calls.results(self.request(op, arguments, device=device))

    def request(
        self,
        op: str,
        arguments: Mapping[str, Any],
        *,
        device: str | None = None,
        modes: Modes = (),
        progress: Callable[[str, int, int | None], None] | None = None,
    ) -> Reply:
        """Like `call`, with modes, and the whole reply.

        A mode is a name, or a dict of its `name` and settings. They go on top of those of the open `td.mode` blocks.
        `progress` is called with `"upload"` or `"download"`, the bytes done, and the bytes in all if that is known.
        """
        scope = scopes.current()
        request = calls.encode_call(op, arguments, device or self.device, modes, scope)
        return calls.decode_reply(self._connection.send(request, progress), scope)

    def close(self) -> None:
        """Give back every tensor, and close the connection."""
        with self._cleanup, contextlib.closing(self._connection):
            self._session().close()

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        _entered_anywhere.append(self)
        return self

    def __exit__(self, *raised: object) -> None:
        _entered.set(tuple([service for service in _entered.get() if service is not self]))
        _entered_anywhere.remove(self)
        self.close()


def current_service() -> Service:
    """The innermost `with` block's. A thread starts outside any, so it takes the latest that is open in the process."""
    for service in reversed(_entered.get() or _entered_anywhere[-1:]):
        return service
    settings = tuple(map(os.environ.get, _VARIABLES))
    return _from_environment.get(settings) or _from_environment.setdefault(settings, connect())


def resolve_device(name: str | None, like: Device | None = None) -> Device:
    """On the service of `like`, or else the current one. None is `like` itself, or else the default."""
    if isinstance(name, Device):
        if like is not None:
            check_same_service(like, name)
        name.session.check_process()
        return name
    if name is not None and not isinstance(name, str):
        raise InvalidArgumentError(f"device is {show(name)}, but should be a name such as 'cpu' or 'cuda'")
    if like is not None:
        return like if name is None else like.session.device(name)
    service = current_service()
    return service._session().device(service.device if name is None else name)


class AsyncService(_Base):
    """`Service` for asyncio, from `connect_async`. Tasks may share it."""

    def __init__(
        self,
        url: str | None,
        *,
        api_key: str | None,
        device: str | None,
        timeout: float | None,
        retries: int = DEFAULT_RETRIES,
        deadline: float | None = None,
    ) -> None:
        from tensord._http.connections import AsyncConnection

        key = self._configure(url, api_key, device)
        self._connection = AsyncConnection(self.url, key, timeout, retries, deadline)

    async def call(self, op: str, /, *, device: str | None = None, **arguments: Any) -> Any:
        """See `Service.call`."""
        return calls.results(await self.request(op, arguments, device=device))

    async def request(
        self, op: str, arguments: Mapping[str, Any], *, device: str | None = None, modes: Modes = ()
    ) -> Reply:
        """See `Service.request`."""
        scope = scopes.current()
        request = calls.encode_call(op, arguments, device or self.device, modes, scope)
        return calls.decode_reply(await self._connection.send(request), scope)

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.aclose()


def connect(
    url: str | None = None,
    *,
    api_key: str | None = None,
    device: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    retries: int = DEFAULT_RETRIES,
    deadline: float | None = None,
    eager: bool | None = None,
) -> Service:
    """Connect to a service. Nothing is sent until the first call.

    `url`, `api_key` and `device` default to `TENSORD_URL`, `TENSORD_API_KEY` and `TENSORD_DEVICE`, and then to
    `http://127.0.0.1:8470`, no key and `cpu`. `timeout` is the longest silence, in seconds, that a call waits out.
    `retries` is how often a request is sent again after a lost connection, or a 429, 502, 503 or 504. `deadline` is
    the seconds that one request may take, retries included; the service then stops it.
    `eager`, or `TENSORD_EAGER=1`, runs each op as it is called, so that a failure is raised on its own line.
    """
    return Service(
        url, api_key=api_key, device=device, timeout=timeout, retries=retries, deadline=deadline, eager=eager
    )


def connect_async(
    url: str | None = None,
    *,
    api_key: str | None = None,
    device: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    retries: int = DEFAULT_RETRIES,
    deadline: float | None = None,
) -> AsyncService:
    """Like `connect`, for `async with` and `await service.call(...)`."""
    return AsyncService(url, api_key=api_key, device=device, timeout=timeout, retries=retries, deadline=deadline)
