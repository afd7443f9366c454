"""The executor of a service that has `--scheduler`. It decodes requests here, and runs programs on Dask workers."""

from collections.abc import Sequence

from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.spool import Spool
from tensord_service.cluster.link import Link
from tensord_service.cluster.remote.router import Router
from tensord_service.engine.core import Engine
from tensord_service.executors.in_process import InProcessExecutor
from tensord_service.settings import Settings
from tensord_service.state.storage.directory import DataDirectory


class DaskExecutor(InProcessExecutor):
    def __init__(self, settings: Settings, scheduler: str, directory: DataDirectory) -> None:
        self._link, store = Link(scheduler, settings.cluster_tls), directory.store()
        try:
            spool = Spool(directory.folder / "spool", store.reserve_quota)
            engine = Engine(settings, ClusterDevice(self._link, spool, settings))
        except BaseException:
            self._link.close()
            raise
        engine.router = Router(engine, self._link, spool)
        super().__init__(engine, directory, store, warms_up=True)

    def status(self) -> str:
        return self._link.status if (status := super().status()) == "ready" else status

    def gauges(self) -> Sequence[tuple[str, str, float]]:
        return (
            ("scheduler_up", "1 while it answers.", self._link.status != "no scheduler"),
            ("scheduler_tasks", "Tasks and values that it knows of.", self._link.tasks),
            ("workers", "Workers that take programs.", len(self._link.available())),
        )

    def close(self) -> None:
        super().close()
        self._link.close()
