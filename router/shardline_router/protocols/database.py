"""Opens the versioned SQLite files that hold users' data under --state-dir."""

import asyncio
import contextlib
import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from shardline_core.admin.key_file import state_folder
from shardline_core.errors import ApiError, first_line
from shardline_core.settings import ServeSettings

T = TypeVar("T")

WAIT_SECONDS = 10  # for the database's thread and for another server's lock, together


def state_dir(settings: ServeSettings) -> Path:
    return Path(settings.state_dir).expanduser() if settings.state_dir else state_folder()


class Database:
    """Runs transactions on a thread of its own. Each holds the file's write lock, so servers may share the file."""

    def __init__(self, path: Path, schema: str, version: int, what: str, logger: logging.Logger) -> None:
        self._path, self._schema, self._version, self._what, self._logger = path, schema, version, what, logger
        self._thread = ThreadPoolExecutor(1, f"{path.stem}-store")
        self._connection: sqlite3.Connection | None = None
        self._failing = False

    @property
    def exists(self) -> bool:
        return os.path.exists(self._path)  # noqa: PTH110 (unlike Path.exists, it takes a closed folder for empty)

    async def run(self, work: Callable[[sqlite3.Connection], T], create: bool = False) -> T:
        """Runs `work` as one transaction, or raises a 503. Until one has had to `create` the file, tables are empty."""
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                result = await asyncio.wrap_future(self._thread.submit(self._transact, work, create))
        except (OSError, sqlite3.Error) as error:
            raise self.unavailable(error) from None
        self._failing &= not create
        return result

    def unavailable(self, error: Exception) -> ApiError:
        """Logs the first of a run of failures, and returns what the client is told."""
        if not self._failing:
            line = "%s cannot be stored in %s: %s. See --state-dir"
            self._logger.warning(line, self._what.capitalize(), self._path, first_line(error))
        self._failing = True
        return ApiError(503, "store_unavailable", f"Stored {self._what} cannot be read now. The log says why.")

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is closed already
            self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _transact(self, work: Callable[[sqlite3.Connection], T], create: bool) -> T:
        if not self.exists:
            self._disconnect()
            if not create:
                with contextlib.closing(sqlite3.connect(":memory:")) as empty:
                    empty.executescript(self._schema)
                    return work(empty)
        connection = self._connection = self._connection or self._connect()
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            return work(connection)

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as setup, contextlib.ExitStack() as on_failure:
            # Two servers may start at once, and SQLite does not wait for a lock while it changes the journal's mode.
            setup.callback(os.close, folder := os.open(self._path.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
            self._path.touch(0o600)  # SQLite gives its other files the same mode
            connection = sqlite3.connect(self._path, WAIT_SECONDS / 2, isolation_level=None)
            on_failure.callback(connection.close)
            if not (found := connection.execute("PRAGMA user_version").fetchone()[0]):
                connection.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL")
                connection.executescript(f"BEGIN; {self._schema} PRAGMA user_version = {self._version}; COMMIT")
            elif found != self._version:
                raise sqlite3.DatabaseError(f"it has version {found}, and this Shardline reads version {self._version}")
            connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
            on_failure.pop_all()
        return connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


class Tables:
    """Is the base of the classes that read and change a database within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._now = time.time()

    def _run(self, query: str, *values: object) -> sqlite3.Cursor:
        return self._connection.execute(query, values)

    def _one(self, query: str, *values: object) -> Any:
        row = self._run(f"{query} LIMIT 1", *values).fetchone()
        return row and row[0]
