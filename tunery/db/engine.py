"""Opening the database, and bringing its schema up to date."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from tunery.errors import TuneryError, summary_of

BUSY_TIMEOUT_SECONDS = 30


def open_engine(url: str) -> Engine:
    try:
        address = make_url(url)
    except ArgumentError:
        raise TuneryError(
            "not a database URL, as in sqlite:///path", "TUNERY_DATABASE_URL"
        ) from None
    if address.get_backend_name() != "sqlite" or address.database in (None, "", ":memory:"):
        raise TuneryError("only an SQLite file is supported: sqlite:///path", "TUNERY_DATABASE_URL")
    path = Path(str(address.database))
    engine = create_engine(address, connect_args={"timeout": BUSY_TIMEOUT_SECONDS})
    event.listen(engine, "connect", _configure_sqlite)
    try:
        with _alone_in(path.parent), engine.begin() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            # The driver would commit each DDL statement, and a kill could leave half a schema.
            connection.exec_driver_sql("BEGIN")
            command.upgrade(alembic_config(connection), "head")
    except CommandError:
        raise TuneryError(f"the store {path} was written by a newer Tunery; upgrade it") from None
    except (OSError, DBAPIError) as error:
        cause = summary_of(getattr(error, "orig", error))
        raise TuneryError(f"cannot open the store {path}: {cause}") from None
    return engine


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "tunery.db:migrations")
    return config


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.execute("PRAGMA foreign_keys=ON")


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Keeps two processes that start together from both creating the tables."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
