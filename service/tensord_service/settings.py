"""The service's settings. Each is a flag of `tensord serve` and a `TENSORD_*` variable."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
import pydantic
from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from tensord.spec.errors import StartupError, show
from tensord.spec.limits import CEILINGS, Limits

Bytes = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Count = Annotated[int, Field(ge=1)]


def _of(default: Any, text: str, **bounds: Any) -> Any:
    return Field(default, description=text, **bounds)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TENSORD_", env_ignore_empty=True, frozen=True)

    host: str = _of("127.0.0.1", "the address to listen on", min_length=1)
    port: int = _of(8470, "the port; 0 picks a free one", ge=0, le=65535)
    data_dir: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("tensord"),
        description="where named tensors are stored; by default in the user's own directory",
    )
    keys_file: Path | None = _of(None, "the file of `tensord keys`; with it, every caller needs a key")
    open_to_anyone: bool = _of(False, "listen beyond loopback without keys")
    allowed_hosts: str = _of("", "without keys: more names that callers may reach the service by, as A,B")
    tls_cert: Path | None = _of(None, "a PEM certificate chain; with it, the service speaks HTTPS")
    tls_key: Path | None = _of(None, "its private key, unless that is in the same file")
    log_level: Literal["info", "warning", "error"] = _of("info", "info logs every request; or warning, or error")
    shutdown_seconds: Seconds = _of(300, "how long running requests get after SIGTERM")

    memory_limit: Bytes | None = _of(None, "the host's memory for tensors and bodies; by default from the container's")
    device_memory_limit: Bytes | None = _of(None, "each card's memory for tensors; by default nine tenths of it")
    memory_quota: Bytes | None = _of(None, "one tenant's share of the host's limit; with keys, 3/4 by default")
    device_memory_quota: Bytes | None = _of(None, "one tenant's share of a card's limit; with keys, 3/4 by default")
    disk_quota: Bytes | None = _of(None, "what one tenant may store; with keys, 3/4 of the disk by default")
    max_running: Count | None = _of(None, "large programs at once; by default two more than the cores", le=1024)
    max_queue: int = _of(256, "requests that may wait", ge=0, le=4096)
    queue_seconds: Seconds = _of(60, "how long a request may wait for its turn")
    pool_size: ByteSize = _of("1GiB", "idle buffers kept for reuse")
    threads: Count | None = _of(None, "threads for one kernel; every core by default", le=4096)
    lease_seconds: int = _of(3600, "a ref's life unless it is used or renewed", ge=1, le=10**9)

    max_body_size: Bytes = _of("1GiB", "the largest body")
    max_json_size: Bytes = _of("64MiB", "the largest JSON body")
    max_inflated_size: Bytes = _of("128MiB", "the most that a compressed body may inflate to")
    max_json_depth: Count = _of(128, "how deep JSON may be nested", le=CEILINGS.json_depth)
    max_rank: Count = _of(CEILINGS.rank, "the dims of a tensor", le=CEILINGS.rank)
    max_elements: Count = _of(2**40, "the product of a tensor's sizes, with 0 counted as 1", le=CEILINGS.elements)
    max_steps: Count = _of(CEILINGS.steps, "the steps of a program", le=CEILINGS.steps)
    max_step_work: Seconds = _of(300, "the estimated work of one op, in seconds of one core")
    max_modes: int = _of(CEILINGS.modes, "the modes on a stack", ge=0, le=CEILINGS.modes)
    max_expression_length: Count = _of(4096, "the characters of a symbolic size", le=CEILINGS.expression_length)
    max_refs: Count = _of(1 << 20, "the refs that one tenant may hold")
    max_stall_seconds: Seconds = _of(60, "how long a caller may take to send or read the next 64 KiB")
    max_request_seconds: Seconds = _of(3600, "the deadline of a request that has no earlier one")

    @property
    def limits(self) -> Limits:
        sizes = self.max_rank, self.max_elements, self.max_steps, self.max_modes
        return Limits(*sizes, self.max_json_depth, self.max_expression_length)

    def share(self, whole: int, quota: int | None = None) -> int:
        """What one tenant may have of something."""
        return min(whole, int(quota or (max(whole * 3 // 4, 1) if self.keys_file else whole)))


def checked(options: Mapping[str, Any]) -> Settings:
    try:
        return Settings(**options)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"the setting {first['loc'][0]} is {show(first['input'])}: {first['msg']}") from None


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    about = "Start the service. Each flag is also a variable: --data-dir is TENSORD_DATA_DIR. A size may have a unit."
    parser = argparse.ArgumentParser("tensord serve", description=about, argument_default=argparse.SUPPRESS)
    parser.allow_abbrev = False  # or a later flag could break a command line that works
    for name, field in Settings.model_fields.items():
        has_default = field.default_factory is None and field.default not in (None, "", False)
        kind: dict[str, Any] = {"action": "store_true"} if field.annotation is bool else {"metavar": "VALUE"}
        text = f"{field.description}" + f" [{field.default}]" * has_default
        parser.add_argument("--" + name.replace("_", "-"), help=text, **kind)
    return vars(parser.parse_args(words))
