"""The API server's connection to the Dask scheduler and workers. It runs on its own thread and event loop."""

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
from tensord_service.cluster import nodes
from tensord_service.cluster.retries import NodeLost
from tensord_service.dispatch import hooks

T = TypeVar("T")

WORKER_WAIT_SECONDS = 5.0
_POLL_SECONDS, _ROSTER_SECONDS, _TIMEOUT_SECONDS = 0.05, 0.2, 20.0
_log = logging.getLogger("tensord")


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


class _Client(Client):  # type: ignore[misc]
    async def _reconnect(self) -> None:
        """Cancel every future and close. Dask's own method would reconnect with stale reference counts."""
        self._timeout = 0
        await super()._reconnect()


class Link:
    """A Dask client that reconnects by itself. Its methods raise `NodeLost` when a peer or its data is lost."""

    def __init__(self, scheduler: str, certificates: Path | None) -> None:
        nodes.configure()
        logging.getLogger("distributed.client").addFilter(
            lambda record: "Failed to reconnect" not in record.getMessage()
        )
        self._network = nodes.Network(certificates)
        self._address = self._network.address("--scheduler", scheduler)
        self.workers: dict[str, WorkerInfo] = {}  # by address
        self.tasks = 0  # the number of tasks and values on the scheduler
        self._client: Client | None = None
        self._failure = "the scheduler has not answered yet"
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
            raise NodeLost
        return client

    def available(self, devices: Collection[str] = ()) -> list[WorkerInfo]:
        """Return the workers that accept programs and have all these devices."""
        return [
            worker
            for worker in self.workers.values()
            if not worker.is_leaving and all(d in worker.devices for d in devices)
        ]

    def await_workers(self, devices: Collection[str] = ()) -> list[WorkerInfo]:
        """Return the available workers with these devices, waiting a few seconds for one to join if there is none."""
        started = time.monotonic()
        while not (workers := self.available(devices)):
            hooks.request.get().check()
            if time.monotonic() - started > WORKER_WAIT_SECONDS:
                reason = (
                    f"no worker has {' and '.join(sorted(devices))} now" if self.available() else "no worker is there"
                )
                raise NoWorkerError(f"{reason if self._client else self._failure}; try again")
            time.sleep(_POLL_SECONDS)
        return workers

    def run(self, coroutine: Coroutine[Any, Any, T], check: Callable[[], object] = lambda: None) -> T:
        """Run a coroutine on the link's event loop, and wait for it.

        Give up if the request is cancelled or `check` raises an error.
        """
        client, running = self._client, asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            while not concurrent.futures.wait([running], _POLL_SECONDS).done:
                hooks.request.get().check()
                check()
                if self._client is not client:
                    raise NodeLost
            with _detecting_node_loss():
                return running.result()
        finally:
            running.cancel()

    def require_present(self, *addresses: str) -> None:
        """Raise `NodeLost` unless all these workers are still connected."""
        if not self.workers.keys() >= set(addresses):
            raise NodeLost

    def submit(self, graph: Mapping[Any, Any], keys: list[Any], **options: Any) -> list[Future]:
        """Submit a graph, and return the futures of its keys. The token keeps Dask from hashing the whole graph."""
        with _detecting_node_loss():
            return list(self.client.get(LLGExpr(graph, _determ_token=uuid.uuid4().hex), keys, sync=False, **options))

    async def scatter(self, values: Mapping[str, Mapping[Any, Sized]]) -> dict[Any, Future]:
        """Send values, grouped by worker address and then by key, and return their futures.

        The transfer is shielded from cancellation, or a worker might hold a value that nobody frees.
        """

        async def send(client: Client, address: str, batch: Mapping[Any, Sized]) -> dict[Any, Future]:
            await client.rpc(address).update_data(data={key: to_serialize(value) for key, value in batch.items()})
            futures, sizes = {key: Future(key, client) for key in batch}, {key: batch[key].nbytes for key in batch}
            try:
                await client.scheduler.update_data(
                    who_has=dict.fromkeys(batch, (address,)), nbytes=sizes, client=client.id
                )
            except KeyError:  # the worker has left meanwhile
                raise ConnectionError from None
            for future in futures.values():
                future._state.finish()
            return futures

        sent = await asyncio.shield(asyncio.gather(*[send(self.client, *pair) for pair in values.items()]))
        return {key: future for futures in sent for key, future in futures.items()}

    async def wait(self, futures: Iterable[Future]) -> None:
        """Wait until every result is in a worker's memory, and raise the error of a task that failed."""
        for future in futures:
            while future.status in ("pending", "lost"):
                await future._state.wait()
            if future.status == "error":
                raise future._state.exception.with_traceback(future._state.traceback)
            if future.status != "finished":
                raise NodeLost

    async def gather(self, futures: Sequence[Future]) -> list[Any]:
        await self.wait(futures)
        try:
            return list(await self.client.gather(list(futures), direct=True))
        except KeyError:  # the scheduler has forgotten a key in the meantime
            raise NodeLost from None

    async def cut_lineage(self, futures: Collection[Future]) -> None:
        """Make the scheduler forget the tasks behind these results, so that a long loop does not grow its graph."""
        if futures and not await self.client.scheduler.cut_lineage(keys=[future.key for future in futures]):
            raise NodeLost

    async def locate(self, future: Future) -> str:
        """Return the address of a worker that holds this value."""
        for address in (await self.client.scheduler.who_has(keys=[future.key]))[future.key]:
            return str(address)
        raise NodeLost

    async def keep_only_on(self, targets: Sequence[tuple[Any, str]]) -> None:
        """Drop the copies of each key from all workers except its target. Dask copies a value instead of moving it."""
        await self.client.scheduler.keep_only_on(targets=targets)

    async def call(self, address: str, handler: str, **arguments: Any) -> Any:
        """Call one of a worker's handlers."""
        return await getattr(self.client.rpc(address), handler)(**arguments)

    def broadcast(self, handler: str, **arguments: Any) -> concurrent.futures.Future[dict[str, Any]]:
        """Call a handler on every worker. The result maps addresses to the answers that came within two seconds."""

        async def call_all() -> dict[str, Any]:
            calls = {address: asyncio.wait_for(self.call(address, handler, **arguments), 2) for address in self.workers}
            answers = zip(calls, await asyncio.gather(*calls.values(), return_exceptions=True), strict=True)
            return {address: answer for address, answer in answers if not isinstance(answer, BaseException)}

        return asyncio.run_coroutine_threadsafe(call_all(), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._is_closing.set)
        self._thread.join(_TIMEOUT_SECONDS)

    async def _maintain(self) -> None:
        connecting = asyncio.create_task(self._reconnect_forever())
        await self._is_closing.wait()
        connecting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await connecting

    async def _reconnect_forever(self) -> None:
        reported = ""
        while True:
            client = _Client(
                self._address, security=self._network.security, asynchronous=True, set_as_default=False,
                direct_to_workers=True, timeout=1,
            )  # fmt: skip
            try:
                await client
                client.scheduler_comm.interval = nodes.BATCH_SECONDS
                cause = await self._poll_roster(client)
            except Exception as error:
                self._failure, cause = "the scheduler does not answer", str(error.__cause__ or error)
            finally:
                was_connected, self._client, self.workers = self._client is not None, None, {}
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(client.close(), 2)
            if was_connected or reported != self._failure:
                _log.warning(reported := self._failure, extra={"fields": {"scheduler": self._address, "cause": cause}})
            await asyncio.sleep(_ROSTER_SECONDS)

    async def _poll_roster(self, client: Client) -> str:
        """Refresh the list of workers until the scheduler becomes unusable, and return the reason."""
        while client.status == "running":
            roster = await asyncio.wait_for(client.scheduler.roster(), _TIMEOUT_SECONDS)
            if roster["version"] != nodes.version():
                self._failure = "the scheduler is of another version than the API server"
                return f"the scheduler has {roster['version']}, and the API server {nodes.version()}"
            if self._client is None:
                _log.info("connected to the scheduler", extra={"fields": {"scheduler": self._address}})
            self._client, self.workers = (
                client,
                {fields["address"]: WorkerInfo(**fields) for fields in roster["workers"]},
            )
            self.tasks = roster["tasks"]
            await asyncio.sleep(_ROSTER_SECONDS)
        raise ConnectionError("the connection closed")


@contextlib.contextmanager
def _detecting_node_loss() -> Iterator[None]:
    """Raise `NodeLost` in place of the errors by which Dask reports a lost peer or lost data."""
    try:
        yield
    except (OSError, concurrent.futures.CancelledError, asyncio.CancelledError) as error:
        if isinstance(error, TensordError):
            raise
        raise NodeLost from error
