"""The API server's connection to the scheduler and the workers. It has a thread and an event loop of its own."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from dask._expr import LLGExpr
from distributed import Client, Future
from distributed.protocol import to_serialize

from tensord.spec.errors import NoWorkerError, TensordError
from tensord_service.backends.cluster.connection import WorkerInfo
from tensord_service.cluster import network
from tensord_service.cluster.retries import Lost
from tensord_service.dispatch import hooks

T = TypeVar("T")

PATIENCE = 5.0  # seconds that a request waits for a worker
_POLL_SECONDS, _ROSTER_SECONDS, _SILENT_SECONDS = 0.05, 0.2, 20.0
_log = logging.getLogger("tensord")


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


class _Client(Client):  # type: ignore[misc]
    async def _reconnect(self) -> None:
        """Dask's own would go on with the old counts of futures. This one cancels them all and closes."""
        self._timeout = 0
        await super()._reconnect()


class Link:
    def __init__(self, scheduler: str, certificates: Path | None) -> None:
        network.configure()
        logging.getLogger("distributed.client").addFilter(
            lambda record: "Failed to reconnect" not in record.getMessage()
        )
        self._network = network.Network(certificates)
        self._address = self._network.address("--scheduler", scheduler)
        self.workers: dict[str, WorkerInfo] = {}  # by address
        self.tasks = 0  # that the scheduler knows of
        self._client: Client | None = None
        self._trouble = "the scheduler has not answered yet"
        self._loop, self._is_closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=lambda: self._loop.run_until_complete(self._maintain()), name="tensord-link", daemon=True
        )
        self._thread.start()

    @property
    def status(self) -> str:
        return "no scheduler" if self._client is None else "ready" if self.available() else "no worker"

    @property
    def client(self) -> Client:
        if (client := self._client) is None or client.status != "running":
            raise Lost
        return client

    def available(self, devices: Collection[str] = ()) -> list[WorkerInfo]:
        return [own for own in self.workers.values() if not own.is_leaving and all(d in own.devices for d in devices)]

    def await_workers(self, devices: Collection[str] = ()) -> list[WorkerInfo]:
        """Those that have all these devices. One may be about to join."""
        started = time.monotonic()
        while not (found := self.available(devices)):
            hooks.request.get().check()
            if time.monotonic() - started > PATIENCE:
                which = (
                    f"no worker has {' and '.join(sorted(devices))} now" if self.available() else "no worker is there"
                )
                raise NoWorkerError(f"{which if self._client else self._trouble}; try again")
            time.sleep(_POLL_SECONDS)
        return found

    def run(self, coroutine: Coroutine[Any, Any, T], check: Callable[[], object] = lambda: None) -> T:
        """For a request's thread. It gives up if the request is no longer wanted, or if `check` raises."""
        client, running = self._client, asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            while not concurrent.futures.wait([running], _POLL_SECONDS).done:
                hooks.request.get().check()
                check()
                if self._client is not client:
                    raise Lost
            with _losing():
                return running.result()
        finally:
            running.cancel()

    def require_present(self, *addresses: str) -> None:
        if not self.workers.keys() >= set(addresses):
            raise Lost

    def submit(self, graph: Mapping[Any, Any], keys: list[Any], **options: Any) -> list[Future]:
        """The graph gets a token, or Dask would hash all of it for one."""
        with _losing():
            return list(self.client.get(LLGExpr(graph, _determ_token=uuid.uuid4().hex), keys, sync=False, **options))

    async def scatter(self, values: Mapping[str, Mapping[Any, Sized]]) -> dict[Any, Future]:
        """By address and key. Once begun it goes on, or a worker might hold what nobody will free."""

        async def placing(client: Client, address: str, own: Mapping[Any, Sized]) -> dict[Any, Future]:
            await client.rpc(address).update_data(data={key: to_serialize(value) for key, value in own.items()})
            futures, sizes = {key: Future(key, client) for key in own}, {key: own[key].nbytes for key in own}
            try:
                await client.scheduler.update_data(
                    who_has=dict.fromkeys(own, (address,)), nbytes=sizes, client=client.id
                )
            except KeyError:  # the worker has left meanwhile
                raise ConnectionError from None
            for future in futures.values():
                future._state.finish()
            return futures

        placed = await asyncio.shield(asyncio.gather(*[placing(self.client, *pair) for pair in values.items()]))
        return {key: future for own in placed for key, future in own.items()}

    async def wait(self, futures: Iterable[Future]) -> None:
        """Until all are in some worker's memory. Raises what a task raised."""
        for future in futures:
            while future.status in ("pending", "lost"):
                await future._state.wait()
            if future.status == "error":
                raise future._state.exception.with_traceback(future._state.traceback)
            if future.status != "finished":
                raise Lost

    async def gather(self, futures: Sequence[Future]) -> list[Any]:
        await self.wait(futures)
        try:
            return list(await self.client.gather(list(futures), direct=True))
        except KeyError:  # of a key that the scheduler has forgotten meanwhile
            raise Lost from None

    async def cut_lineage(self, futures: Collection[Future]) -> None:
        """Have the scheduler forget how these were made, so that a long loop does not grow it."""
        if futures and not await self.client.scheduler.cut_lineage(keys=[future.key for future in futures]):
            raise Lost

    async def locate(self, future: Future) -> str:
        for address in (await self.client.scheduler.who_has(keys=[future.key]))[future.key]:
            return str(address)
        raise Lost

    async def keep_only_on(self, homes: Sequence[tuple[Any, str]]) -> None:
        """Each key with the worker that is to hold it. Dask copies where it is asked to move."""
        await self.client.scheduler.keep_only_on(homes=homes)

    async def call(self, address: str, question: str, **arguments: Any) -> Any:
        return await getattr(self.client.rpc(address), question)(**arguments)

    def broadcast(self, message: str, **arguments: Any) -> concurrent.futures.Future[dict[str, Any]]:
        """Gives, by address, the answers of the workers that answer within two seconds."""

        async def telling() -> dict[str, Any]:
            asked = {own: asyncio.wait_for(self.call(own, message, **arguments), 2) for own in self.workers}
            answers = zip(asked, await asyncio.gather(*asked.values(), return_exceptions=True), strict=True)
            return {address: answer for address, answer in answers if not isinstance(answer, BaseException)}

        return asyncio.run_coroutine_threadsafe(telling(), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._is_closing.set)
        self._thread.join(_SILENT_SECONDS)

    async def _maintain(self) -> None:
        connecting = asyncio.create_task(self._connect_again_and_again())
        await self._is_closing.wait()
        connecting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await connecting

    async def _connect_again_and_again(self) -> None:
        reported = ""
        while True:
            client = _Client(
                self._address, security=self._network.security, asynchronous=True, set_as_default=False,
                direct_to_workers=True, timeout=1,
            )  # fmt: skip
            try:
                await client
                client.scheduler_comm.interval = network.BATCH_SECONDS
                cause = await self._follow(client)
            except Exception as error:
                self._trouble, cause = "the scheduler does not answer", str(error.__cause__ or error)
            finally:
                was_connected, self._client, self.workers = self._client is not None, None, {}
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(client.close(), 2)
            if was_connected or reported != self._trouble:
                _log.warning(reported := self._trouble, extra={"fields": {"scheduler": self._address, "cause": cause}})
            await asyncio.sleep(_ROSTER_SECONDS)

    async def _follow(self, client: Client) -> str:
        """Until the scheduler is of no more use. Gives why."""
        while client.status == "running":
            roster = await asyncio.wait_for(client.scheduler.roster(), _SILENT_SECONDS)
            if roster["version"] != network.version():
                self._trouble = "the scheduler is of another version than the API server"
                return f"the scheduler has {roster['version']}, and the API server {network.version()}"
            if self._client is None:
                _log.info("connected to the scheduler", extra={"fields": {"scheduler": self._address}})
            self._client, self.workers = client, {own["address"]: WorkerInfo(**own) for own in roster["workers"]}
            self.tasks = roster["tasks"]
            await asyncio.sleep(_ROSTER_SECONDS)
        raise ConnectionError("the connection closed")


@contextlib.contextmanager
def _losing() -> Iterator[None]:
    """These are Dask's ways to say that a peer, or the data on it, has gone."""
    try:
        yield
    except (OSError, concurrent.futures.CancelledError, asyncio.CancelledError) as error:
        if isinstance(error, TensordError):
            raise
        raise Lost from error
