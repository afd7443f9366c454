"""What the `cluster` device needs from a connection to Dask. `tensord_service.cluster.link` implements it."""

from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from distributed import Future

T = TypeVar("T")


class WorkerInfo(NamedTuple):
    """What a Dask worker announced when it joined."""

    name: str
    address: str
    devices: Mapping[str, str]  # the dispatch key of each device, by the device's name
    threads: int
    memory: int  # bytes
    disk: int  # bytes
    is_leaving: bool


class Connection(Protocol):
    """A connection to a Dask scheduler and its workers. A request's thread passes the coroutines to `run`."""

    workers: dict[str, WorkerInfo]

    def available(self) -> list[WorkerInfo]: ...
    def await_workers(self) -> list[WorkerInfo]: ...
    def require_present(self, *addresses: str) -> None: ...
    def run(self, coroutine: Coroutine[Any, Any, T], check: Callable[[], object]) -> T: ...
    def submit(self, graph: Mapping[Any, Any], keys: list[Any], **options: Any) -> list[Future]: ...
    async def scatter(self, values: Mapping[str, Mapping[Any, Any]]) -> dict[Any, Future]: ...
    async def wait(self, futures: Iterable[Future]) -> None: ...
    async def gather(self, futures: Sequence[Future]) -> list[Any]: ...
    async def cut_lineage(self, futures: Collection[Future]) -> None: ...


def is_lost(future: Future) -> bool:
    """Return whether a value that Dask cannot recompute has been lost with its worker or the scheduler."""
    return bool(future.status != "finished" or future.client.status != "running")
