"""Settings, read from TUNERY_* environment variables."""

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated

import platformdirs
from pydantic import (
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tunery.errors import InvalidError, brief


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
    measurers: Annotated[tuple[tuple[str, int], ...], NoDecode] = ()
    measurer_key: SecretStr | None = None

    @field_validator("measurers", mode="before")
    @classmethod
    def _addresses(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        addresses = []
        for word in value.replace(",", " ").split():
            match = re.fullmatch(r"([\w.-]+):(\d{1,5})", word, re.ASCII)
            if not match or int(match[2]) > 65535:
                raise InvalidError(f"{brief(word)} is not of the form host:port")
            addresses.append((match[1], int(match[2])))
        return addresses

    @field_validator("measurer_key")
    @classmethod
    def _key_for_measurers(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if info.data.get("measurers") and key is None:
            raise InvalidError(
                "TUNERY_MEASURERS needs it: give the key that they were started with"
            )
        return key

    @field_validator("home", "cpu_lock")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @property
    def store_url(self) -> str:
        return self.database_url or f"sqlite:///{self.home / 'tunery.db'}"
