"""The service's settings. Each is a flag of `tensord serve` and a `TENSORD_*` variable."""

from pathlib import Path

import platformdirs
from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TENSORD_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8470, ge=0, le=65535)
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("tensord"))
    max_body_size: ByteSize = ByteSize(1 << 30)
    max_json_size: ByteSize = ByteSize(64 << 20)
    pool_size: ByteSize = ByteSize(1 << 30)
    lease_seconds: int = Field(3600, ge=1, le=10**9)
    threads: int | None = Field(None, ge=1, le=4096)
