"""Choose the executor that suits a service's settings and platform."""

import os
import sys

from tensord.spec.errors import StartupError
from tensord_service.engine.core import Engine
from tensord_service.executors import Executor
from tensord_service.executors.in_process import InProcessExecutor
from tensord_service.settings import Settings
from tensord_service.state.storage.directory import DataDirectory


def create_executor(settings: Settings, *, is_embedded: bool) -> Executor:
    """Return an executor, which holds the data directory until it is closed."""
    directory = DataDirectory(
        settings.data_dir.expanduser(), lambda disk: settings.tenant_quota(disk, settings.disk_quota)
    )
    try:
        if settings.scheduler:
            return _dask_executor(settings, settings.scheduler, directory)
        if sys.platform != "win32" and hasattr(os, "fork") and not is_embedded:
            from tensord_service.executors.processes.executor import ProcessExecutor

            return ProcessExecutor(settings, directory)
        return InProcessExecutor(Engine(settings), directory, directory.store(), warms_up=not is_embedded)
    except BaseException:
        directory.close()
        raise


def _dask_executor(settings: Settings, scheduler: str, directory: DataDirectory) -> Executor:
    try:
        from tensord_service.executors.dask import DaskExecutor
    except ModuleNotFoundError as error:
        advice = "in tensord's checkout run: pip install '.[cluster]'"
        raise StartupError(f"--scheduler needs the package {error.name}; {advice}") from None
    return DaskExecutor(settings, scheduler, directory)
