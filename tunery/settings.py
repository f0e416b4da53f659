"""Settings, read from TUNERY_* environment variables."""

import os
import tempfile
from pathlib import Path

import platformdirs
from pydantic import ByteSize, Field, PositiveFloat, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TUNERY_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("tunery"))
    database_url: str | None = None
    token: SecretStr | None = None
    threads: PositiveInt = Field(default_factory=usable_cores)
    max_tensor_bytes: ByteSize = Field(ByteSize(2 << 30), gt=0)
    max_queued_jobs: PositiveInt = 1000
    build_timeout: PositiveFloat = 30
    run_timeout: PositiveFloat = 10
    reference_timeout: PositiveFloat = 900
    lease_seconds: PositiveFloat = 6
    cpu_lock: Path = Field(default_factory=lambda: Path(tempfile.gettempdir(), "tunery-cpu.lock"))

    @field_validator("home", "cpu_lock")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @property
    def store_url(self) -> str:
        return self.database_url or f"sqlite:///{self.home / 'tunery.db'}"
