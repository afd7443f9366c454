"""`tensord scheduler`: Dask's scheduler without its HTTP port, and with a version check and handlers of our own."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Any

import distributed
from distributed.comm import Comm
from distributed.scheduler import DEFAULT_EXTENSIONS

from tensord.spec.errors import StartupError
from tensord_service import logs
from tensord_service.cluster import nodes
from tensord_service.cluster.options import SchedulerOptions
from tensord_service.cluster.signals import set_on_termination

_log = logging.getLogger("tensord")


class Scheduler(distributed.Scheduler):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        # Only the active memory manager is enabled. The `spans` extension records every task that ever ran, and
        # `stealing` moves chunks that take longer to send than to compute.
        super().__init__(extensions={"amm": DEFAULT_EXTENSIONS["amm"]}, **options)
        self.handlers.update(roster=self.roster, cut_lineage=self.cut_lineage, note_leaving=self.note_leaving)
        self.handlers["keep_only_on"] = self.keep_only_on

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass

    async def add_worker(self, comm: Comm, *, name: str, extra: dict[str, Any], **rest: Any) -> None:
        """Admit a worker only if it runs the same version of tensord and its libraries."""
        if (version := extra.get("version")) == nodes.version():
            _log.info("a worker joins", extra={"fields": {"worker": name}})
            await super().add_worker(comm, name=name, extra=extra, **rest)
            return
        reason = f"the worker has {version or 'no tensord'}, and the scheduler has {nodes.version()}"
        _log.warning("refused a worker of another version", extra={"fields": {"worker": name, "cause": reason}})
        await comm.write({"status": "error", "message": reason, "time": time.time()})

    def roster(self) -> dict[str, Any]:
        """Describe the cluster to the API server, which polls this."""
        for stream in (*self.stream_comms.values(), *self.client_comms.values()):
            stream.interval = nodes.BATCH_SECONDS
        workers = [
            {"name": worker.name, "address": worker.address, "threads": worker.nthreads, **worker.extra["worker_info"]}
            for worker in self.workers.values()
        ]
        return {"version": nodes.version(), "workers": workers, "tasks": len(self.tasks)}

    def note_leaving(self, name: str) -> None:
        self.workers[self.aliases[name]].extra["worker_info"]["is_leaving"] = True

    def keep_only_on(self, targets: Sequence[tuple[Any, str]]) -> None:
        """Drop each key's other copies. One that a task is about to read stays until the memory manager drops it."""
        for key, address in targets:
            if (task := self.tasks.get(key)) and (target := self.workers.get(address)) in (task.who_has or ()):
                for other in task.who_has - {target, *[reader.processing_on for reader in task.waiters or ()]}:
                    self.request_remove_replicas(other.address, [key], stimulus_id=f"keep-only-on-{time.time()}")

    def cut_lineage(self, keys: Sequence[Any]) -> bool:
        """Make results like scattered data, which has no tasks behind it. Return False if one is not in memory."""
        tasks = [self.tasks.get(key) for key in keys]
        if not all(task is not None and task.state == "memory" for task in tasks):
            return False
        unneeded = {}
        for task in tasks:
            task.run_spec = task.worker_restrictions = None
            for earlier in task.dependencies:
                earlier.dependents.remove(task)
                if not earlier.dependents and not earlier.who_wants:
                    unneeded[earlier.key] = "forgotten"
            task.dependencies.clear()
        self.transitions(unneeded, f"cut-lineage-{time.time()}")
        return True


def main(flags: Sequence[str]) -> None:
    options = SchedulerOptions.from_options(SchedulerOptions.parse_flags(flags))
    logs.install(options.log_level)
    nodes.configure()
    asyncio.run(_serve(options))


async def _serve(options: SchedulerOptions) -> None:
    network = nodes.Network(options.cluster_tls)
    address = network.url("--host", options.host, options.port)
    scheduler = Scheduler(host=address, port=options.port, protocol=network.scheme, security=network.security)
    try:
        await scheduler
    except RuntimeError as error:
        cause = getattr(error.__cause__, "strerror", error.__cause__)
        raise StartupError(f"cannot listen on {options.host}, port {options.port}: {cause}") from None
    is_stopping = asyncio.Event()
    set_on_termination(is_stopping)
    logs.announce(f"scheduler listening on {scheduler.listen_address}")
    await is_stopping.wait()
    await scheduler.close()
