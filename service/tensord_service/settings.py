"""The service's settings. Each is a flag of `tensord serve` and a `TENSORD_*` variable."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import platformdirs
import pydantic
from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensord.spec.errors import StartupError, show
from tensord.spec.limits import CEILINGS, Limits

Bytes = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Count = Annotated[int, Field(ge=1)]

_POLICY = (
    "keys_file", "memory_quota", "device_memory_quota", "queue_seconds", "max_rank", "max_elements", "max_steps",
    "max_step_work", "max_modes",
)  # fmt: skip
_SERVICE_LINKS = ("tcp://", "udp://", "sctp://")


def setting(default: Any, text: str, **bounds: Any) -> Any:
    return Field(default, description=text, **bounds)


class Flags(BaseSettings):
    """A command's settings. The variables of those in `flags_only` are the API server's, and mean nothing here."""

    model_config = SettingsConfigDict(env_prefix="TENSORD_", env_ignore_empty=True, frozen=True)
    command: ClassVar[str]
    flags_only: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        ignored = list(cls.flags_only)
        # For a Service named tensord, Kubernetes sets TENSORD_PORT to that Service's address. So does a Docker link.
        if os.environ.get("TENSORD_PORT", "").startswith(_SERVICE_LINKS):
            ignored.append("port")
        try:
            return cls(**{**{name: cls.model_fields[name].default for name in ignored}, **options})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise StartupError(f"the setting {first['loc'][0]} is {show(first['input'])}: {first['msg']}") from None

    @classmethod
    def parse_flags(cls, words: Sequence[str]) -> dict[str, Any]:
        but = f" but {', '.join(['--' + name for name in cls.flags_only])}" * bool(cls.flags_only)
        about = f"{cls.__doc__} Each flag{but} is also a variable: --log-level is TENSORD_LOG_LEVEL."
        about += " A size may have a unit." * any(name.endswith("_limit") for name in cls.model_fields)
        parser = argparse.ArgumentParser(cls.command, description=about, argument_default=argparse.SUPPRESS)
        parser.allow_abbrev = False  # or a later flag could break a command line that works
        for name, field in cls.model_fields.items():
            has_default = field.default_factory is None and field.default not in (None, "", False)
            kind: dict[str, Any] = {"action": "store_true"} if field.annotation is bool else {"metavar": "VALUE"}
            text = f"{field.description}" + f" [{field.default}]" * has_default
            parser.add_argument("--" + name.replace("_", "-"), help=text, **kind)
        return vars(parser.parse_args(words))


class Settings(Flags):
    """Start the service."""

    command: ClassVar[str] = "tensord serve"

    host: str = setting("127.0.0.1", "the address to listen on", min_length=1)
    port: int = setting(8470, "the port; 0 picks a free one", ge=0, le=65535)
    data_dir: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("tensord"),
        description="where named tensors are stored; by default in the user's own directory",
    )
    keys_file: Path | None = setting(None, "the file of `tensord keys`; with it, every caller needs a key")
    open_to_anyone: bool = setting(False, "listen beyond loopback without keys")
    allowed_hosts: str = setting("", "without keys: more names that callers may reach the service by, as A,B")
    tls_cert: Path | None = setting(None, "a PEM certificate chain; with it, the service speaks HTTPS")
    tls_key: Path | None = setting(None, "its private key, unless that is in the same file")
    log_level: Literal["info", "warning", "error"] = setting("info", "info logs every request; or warning, or error")
    shutdown_seconds: Seconds = setting(300, "how long running requests get after SIGTERM")

    memory_limit: Bytes | None = setting(
        None, "the host's memory for tensors and bodies; by default from the container's"
    )
    device_memory_limit: Bytes | None = setting(None, "each card's memory for tensors; by default nine tenths of it")
    memory_quota: Bytes | None = setting(None, "one tenant's share of the host's limit; with keys, 3/4 by default")
    device_memory_quota: Bytes | None = setting(None, "one tenant's share of a card's limit; with keys, 3/4 by default")
    disk_quota: Bytes | None = setting(None, "what one tenant may store; with keys, 3/4 of the disk by default")
    max_running: Count | None = setting(None, "large programs at once; by default two more than the cores", le=1024)
    max_queue: int = setting(256, "requests that may wait", ge=0, le=4096)
    queue_seconds: Seconds = setting(60, "how long a request may wait for its turn")
    pool_size: ByteSize = setting("1GiB", "idle buffers kept for reuse")
    threads: Count | None = setting(None, "threads for one kernel; every usable core by default", le=4096)
    max_workers: Count = setting(256, "tenants that may have a worker process at once", le=4096)
    worker_idle_seconds: Seconds = setting(600, "how long a worker process stays when it holds no tensors")
    stop_seconds: Seconds = setting(10, "how long an op that nobody waits for may go on before its worker is ended")
    lease_seconds: int = setting(3600, "a ref's life unless it is used or renewed", ge=1, le=10**9)

    scheduler: str | None = setting(None, "HOST:PORT of `tensord scheduler`; with it, programs run on workers")
    cluster_tls: Path | None = setting(None, "the folder of `tensord certs`; needed beyond loopback")
    local_elements: int = setting(1 << 16, "a program that reads and makes fewer elements stays here", ge=0)
    chunk_size: Count = setting(1 << 24, "the elements of one chunk on the device cluster", le=1 << 28)
    max_tasks: Count = setting(1 << 18, "the tasks that one program may make on the device cluster")

    max_body_size: Bytes = setting("1GiB", "the largest body")
    max_json_size: Bytes = setting("64MiB", "the largest JSON body")
    max_inflated_size: Bytes = setting("128MiB", "the most that a compressed body may inflate to")
    max_json_depth: Count = setting(128, "how deep JSON may be nested", le=CEILINGS.json_depth)
    max_rank: Count = setting(CEILINGS.rank, "the dims of a tensor", le=CEILINGS.rank)
    max_elements: Count = setting(2**40, "the product of a tensor's sizes, with 0 counted as 1", le=CEILINGS.elements)
    max_steps: Count = setting(CEILINGS.steps, "the steps of a program", le=CEILINGS.steps)
    max_step_work: Seconds = setting(300, "the estimated work of one op, in seconds of one core")
    max_modes: int = setting(CEILINGS.modes, "the modes on a stack", ge=0, le=CEILINGS.modes)
    max_expression_length: Count = setting(4096, "the characters of a symbolic size", le=CEILINGS.expression_length)
    max_refs: Count = setting(1 << 20, "the refs that one tenant may hold")
    max_stall_seconds: Seconds = setting(60, "how long a caller may take to send or read the next 64 KiB")
    max_request_seconds: Seconds = setting(3600, "the deadline of a request that has no earlier one")

    @property
    def limits(self) -> Limits:
        sizes = self.max_rank, self.max_elements, self.max_steps, self.max_modes
        return Limits(*sizes, self.max_json_depth, self.max_expression_length)

    @property
    def sweep_seconds(self) -> float:
        """How often expired leases are swept."""
        return min(self.lease_seconds / 4, 5)

    @property
    def policy(self) -> dict[str, Any]:
        """What holds on the workers too."""
        return {name: getattr(self, name) for name in _POLICY}

    def tenant_quota(self, whole: int, quota: int | None = None) -> int:
        """What one tenant may have of something."""
        return min(whole, int(quota or (max(whole * 3 // 4, 1) if self.keys_file else whole)))
