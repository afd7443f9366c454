"""The flags of `tensord scheduler` and `tensord worker`."""

from pathlib import Path
from typing import ClassVar, Literal

from tensord_service.cluster.network import PORT
from tensord_service.settings import Bytes, Count, Flags, Seconds, described

_LEVELS = "info, warning or error"


class SchedulerOptions(Flags):
    """Start the scheduler of a cluster."""

    command: ClassVar[str] = "tensord scheduler"
    flags_only: ClassVar[tuple[str, ...]] = ("host", "port")

    host: str = described("127.0.0.1", "the address to listen on", min_length=1)
    port: int = described(PORT, "the port; 0 picks a free one", ge=0, le=65535)
    cluster_tls: Path | None = described(None, "the folder of `tensord certs`; needed beyond loopback")
    log_level: Literal["info", "warning", "error"] = described("info", _LEVELS)


class WorkerOptions(Flags):
    """Start a worker, which joins a scheduler."""

    command: ClassVar[str] = "tensord worker"
    flags_only: ClassVar[tuple[str, ...]] = ("host", "port", "contact", "name")

    scheduler: str | None = described(None, "its address, as HOST:PORT")
    cluster_tls: Path | None = described(None, "the folder of `tensord certs`; needed beyond loopback")
    host: str | None = described(None, "the address to listen on; by default the one that leads to the scheduler")
    port: int = described(0, "the port; 0 picks a free one", ge=0, le=65535)
    contact: str | None = described(
        None, "HOST:PORT by which the other nodes reach it, if that is not where it listens"
    )
    name: str | None = described(None, "by default the machine's name and a random suffix", max_length=256)
    memory_limit: Bytes | None = described(None, "its memory for tensors; by default from the container's")
    device_memory_limit: Bytes | None = described(None, "each card's memory for tensors; by default nine tenths of it")
    threads: Count | None = described(
        None, "threads for one kernel, and chunks at once; by default each usable core, and a chunk per GiB", le=4096
    )
    spill_dir: Path | None = described(None, "where chunks go that do not fit in memory; by default a temporary folder")
    spill_limit: Bytes | None = described(None, "the bytes of those; by default half of the disk's free space")
    shutdown_seconds: Seconds = described(45, "how long running programs get after SIGTERM")
    log_level: Literal["info", "warning", "error"] = described("info", _LEVELS)
