"""Keeps files and batches in SQLite, with the files' contents in a folder beside it.

A job's results are appended to its two files within the transaction that records their lines and the files' new
lengths. Whatever lies beyond those lengths was never committed, and is overwritten. So each line is there exactly once,
whenever a router dies and whichever router goes on.
"""

import contextlib
import logging
import os
import secrets
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import msgspec
from msgspec import Struct, field

from shardline_core.errors import ApiError, invalid, quote
from shardline_router import limits
from shardline_router.protocols.batches.lines import Result
from shardline_router.protocols.batches.schema import DAY, KEEP_SECONDS, Batch, BatchBody, File, Status
from shardline_router.protocols.database import Database, Tables

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

VERSION = 1
FILE_NAME, FOLDER_NAME = "batches.sqlite", "files"
KINDS = ("output", "error")  # a job's files, by whether a line failed
_SCHEMA = """
CREATE TABLE files (id TEXT PRIMARY KEY, owner TEXT, purpose TEXT, name TEXT, bytes INTEGER, expires REAL, data BLOB);
CREATE INDEX files_by_owner ON files (owner, id);
CREATE TABLE batches (id TEXT PRIMARY KEY, owner TEXT, input TEXT, bytes INTEGER, ended REAL, data BLOB);
CREATE INDEX batches_by_owner ON batches (owner, id);
CREATE INDEX batches_by_end ON batches (ended);
CREATE TABLE done (batch TEXT, line INTEGER, PRIMARY KEY (batch, line)) WITHOUT ROWID;
"""


class Job(Struct, kw_only=True):
    """Holds a batch, with what its client is not shown."""

    batch: Batch
    key: str  # the name of its API key
    owner: str
    input: str  # the name of its input in the folder
    keep_seconds: int  # for its results
    lengths: list[int] = field(default_factory=lambda: [0, 0])  # of its files, in the order of KINDS


class Paging(NamedTuple):
    limit: int
    after: str
    ascending: bool


class _Usage(Struct):
    usage: dict[str, Any]


class _Response(Struct):
    body: _Usage


class _Success(Struct):
    response: _Response


def new_id(prefix: str) -> str:
    """Makes an id that sorts by its time, so that a page can follow even one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def open_private(path: Path) -> int:
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


class BatchStore:
    """Runs each method of `BatchTables` as one transaction."""

    def __init__(self, state_dir: Path) -> None:
        self.folder = state_dir / FOLDER_NAME
        self.database = Database(state_dir / FILE_NAME, _SCHEMA, VERSION, "files and batches", logger)

    async def call(self, work: Callable[Concatenate["BatchTables", P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        create = work is BatchTables.add_file
        return await self.database.run(lambda link: work(BatchTables(link, self.folder), *args, **kwargs), create)


class BatchTables(Tables):
    """Reads and changes the tables. A method that takes an owner raises a 404 for what is not that owner's."""

    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        super().__init__(connection)
        self._folder = folder

    def room(self, owner: str) -> int:
        """Returns the bytes that an owner may add, by the rule with which keys share every limit."""
        held = "SELECT owner, bytes FROM files UNION ALL SELECT owner, bytes FROM batches WHERE ended IS NULL"
        own, total = self._run(f"SELECT total(bytes * (owner = ?)), total(bytes) FROM ({held})", owner).fetchone()
        return int(2 * limits.MAX_STORED_FILE_BYTES - total - own) // 2

    def add_file(self, owner: str, file_id: str, filename: str, size: int, keep_seconds: int) -> File:
        if self._one("SELECT count(*) FROM files WHERE owner = ?", owner) >= limits.MAX_FILES:
            raise invalid("file", f"This API key has {limits.MAX_FILES} files. Delete some.", "storage_full")
        if size > self.room(owner):
            raise storage_full()
        return self._add_file(owner, file_id, file_id, filename, "batch", size, keep_seconds)

    def file(self, owner: str, file_id: str, param: str | None = None) -> tuple[File, Path]:
        query = "SELECT data, name FROM files WHERE id = ? AND owner = ? AND expires > ?"
        if (row := self._run(query, file_id, owner, self._now).fetchone()) is None:
            raise ApiError(404, "file_not_found", _absent(f"The file {quote(file_id)}"), param)
        return msgspec.json.decode(row[0], type=File), self._folder / row[1]

    def files(self, owner: str, purpose: str, paging: Paging) -> list[File]:
        rows = self._page(
            "files", paging, "owner = ? AND expires > ? AND ? IN ('', purpose)", owner, self._now, purpose
        )
        return [msgspec.json.decode(data, type=File) for data in rows]

    def delete_file(self, owner: str, file_id: str) -> None:
        self.file(owner, file_id)
        self._run("UPDATE files SET expires = 0 WHERE id = ?", file_id)
        self._remove_expired()

    def add_batch(self, owner: str, key: str, body: BatchBody, model: str) -> Batch:
        _, path = self.file(owner, body.input_file_id, "input_file_id")
        counts = "SELECT count(*), total(ended IS NULL) FROM batches WHERE owner = ?"
        count, still_open = self._run(counts, owner).fetchone()
        if still_open >= limits.MAX_OPEN_BATCHES:
            message = f"This API key has {limits.MAX_OPEN_BATCHES} unfinished batches. Wait for one, or cancel one."
            raise ApiError(429, "too_many_batches", message)
        if count >= limits.MAX_BATCHES:
            oldest = self._one("SELECT id FROM batches WHERE owner = ? AND ended IS NOT NULL ORDER BY id", owner)
            self._run("DELETE FROM batches WHERE id = ?", oldest)
        batch = Batch(
            id=new_id("batch_"),
            endpoint=body.endpoint,
            model=model,
            input_file_id=body.input_file_id,
            completion_window=body.completion_window,
            created_at=int(self._now),
            expires_at=int(self._now) + DAY,
            metadata=body.metadata,
        )
        self._save(
            Job(batch=batch, key=key, owner=owner, input=path.name, keep_seconds=body.output_expires_after.seconds)
        )
        return batch

    def batch(self, owner: str, batch_id: str) -> Batch:
        return self._owned(owner, batch_id).batch

    def batches(self, owner: str, paging: Paging) -> list[Batch]:
        return [msgspec.json.decode(data, type=Job).batch for data in self._page("batches", paging, "owner = ?", owner)]

    def cancel(self, owner: str, batch_id: str) -> Batch:
        """Asks whichever router runs the job to end it."""
        batch = (job := self._owned(owner, batch_id)).batch
        if batch.status in ("validating", "in_progress"):
            self._move(job, "cancelling")
        elif batch.status not in ("cancelling", "cancelled"):
            raise ApiError(409, "batch_ended", f"The batch has {batch.status}, so it cannot be cancelled.")
        return batch

    def open_jobs(self) -> list[Job]:
        rows = self._run("SELECT data FROM batches WHERE ended IS NULL ORDER BY id")
        return [msgspec.json.decode(data, type=Job) for (data,) in rows]

    def job(self, batch_id: str) -> Job:
        return self._owned(self._one("SELECT owner FROM batches WHERE id = ?", batch_id), batch_id)

    def done_lines(self, batch_id: str) -> bytearray:
        """Returns a flag for each line's number, which is set if the line has its result."""
        done = bytearray(limits.MAX_BATCH_LINES + 1)
        for (line,) in self._run("SELECT line FROM done WHERE batch = ?", batch_id):
            done[line] = 1
        return done

    def begin(self, batch_id: str, total: int) -> None:
        if (job := self.job(batch_id)).batch.status == "validating":
            job.batch.request_counts.total = total
            self._move(job, "in_progress")

    def append(self, batch_id: str, results: list[Result]) -> bool:
        """Stores the results that the job lacks, and returns whether its owner has room for more."""
        if not (batch := (job := self.job(batch_id)).batch).is_open:
            return True
        add = "INSERT OR IGNORE INTO done VALUES (?, ?)"
        new = [each for each in results if self._run(add, batch_id, each.number).rowcount]
        for failed, kind in enumerate(KINDS):
            if data := b"".join(each.data for each in new if each.failed == failed):
                with os.fdopen(open_private(self._folder / f"{batch_id}.{kind}"), "r+b") as file:
                    file.seek(job.lengths[failed])
                    job.lengths[failed] += file.write(data)
                    file.flush()
                    os.fsync(file)
        for each in new:
            batch.request_counts.failed += each.failed
            if not each.failed:
                batch.request_counts.completed += 1
                batch.usage.add(msgspec.json.decode(each.data, type=_Success).response.body.usage)
        self._save(job)
        return self.room(job.owner) > 0

    def end(self, batch_id: str, status: Status, errors: list[dict[str, Any]]) -> Batch:
        """Ends a job, and makes files of whatever results it has."""
        if not (batch := (job := self.job(batch_id)).batch).is_open:
            return batch
        for kind, size in zip(KINDS, job.lengths, strict=True):
            path = self._folder / f"{batch_id}.{kind}"
            if size and path.exists():
                os.truncate(path, size)
                names = new_id("file-"), path.name, f"{batch_id}_{kind}.jsonl"
                file = self._add_file(job.owner, *names, "batch_output", size, job.keep_seconds)
                setattr(batch, f"{kind}_file_id", file.id)
            else:
                path.unlink(missing_ok=True)
        batch.errors = {"object": "list", "data": errors} if errors else None
        batch.finalizing_at = int(self._now) if status == "completed" else None
        self._move(job, "cancelled" if batch.status == "cancelling" else status)
        self._run("DELETE FROM done WHERE batch = ?", batch_id)
        self._remove_expired()
        return batch

    def sweep(self) -> None:
        """Removes what has expired, and what a router that died during an upload has left."""
        self._remove_expired()
        self._run("DELETE FROM batches WHERE ended < ?", self._now - KEEP_SECONDS)
        known = {
            name for (name,) in self._run("SELECT name FROM files UNION SELECT id FROM batches WHERE ended IS NULL")
        }
        for path in [*self._folder.glob("file-" + "?" * 32), *self._folder.glob("batch_" + "?" * 32 + ".*")]:
            with contextlib.suppress(FileNotFoundError):
                if known.isdisjoint([path.name, path.stem]) and path.stat().st_mtime < self._now - DAY:
                    path.unlink()

    def _remove_expired(self) -> None:
        """Removes the files that are deleted or expired. A job's input stays until the job has ended."""
        unused = "expires <= ? AND name NOT IN (SELECT input FROM batches WHERE ended IS NULL)"
        for (name,) in self._run(f"SELECT name FROM files WHERE {unused}", self._now):
            (self._folder / name).unlink(missing_ok=True)
        self._run(f"DELETE FROM files WHERE {unused}", self._now)

    def _add_file(self, owner: str, file_id: str, name: str, filename: str, purpose: str, size: int, keep: int) -> File:
        now = int(self._now)
        file = File(id=file_id, bytes=size, created_at=now, expires_at=now + keep, filename=filename, purpose=purpose)
        row = file_id, owner, purpose, name, size, file.expires_at, msgspec.json.encode(file)
        self._run("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", *row)
        return file

    def _owned(self, owner: str, batch_id: str) -> Job:
        if (data := self._one("SELECT data FROM batches WHERE id = ? AND owner = ?", batch_id, owner)) is None:
            raise ApiError(404, "batch_not_found", _absent(f"The batch {quote(batch_id)}"))
        return msgspec.json.decode(data, type=Job)

    def _move(self, job: Job, status: Status) -> None:
        job.batch.status = status
        setattr(job.batch, f"{status}_at", int(self._now))
        self._save(job)

    def _save(self, job: Job) -> None:
        ended = None if job.batch.is_open else self._now
        row = job.batch.id, job.owner, job.input, sum(job.lengths), ended, msgspec.json.encode(job)
        self._run("INSERT OR REPLACE INTO batches VALUES (?, ?, ?, ?, ?, ?)", *row)

    def _page(self, table: str, paging: Paging, where: str, *values: object) -> list[bytes]:
        """Returns one row more than the page holds, if there is one."""
        beyond, order = (">", "ASC") if paging.ascending else ("<", "DESC")
        query = f"SELECT data FROM {table} WHERE {where} AND (? = '' OR id {beyond} ?) ORDER BY id {order} LIMIT ?"
        return [data for (data,) in self._run(query, *values, paging.after, paging.after, paging.limit + 1)]


def storage_full() -> ApiError:
    message = f"This API key has used its share of the {limits.MAX_STORED_FILE_BYTES} bytes for files. Delete some."
    return invalid(None, message, "storage_full")


def _absent(what: str) -> str:
    return f"{what} was not found. It was not made with this API key, or it was deleted, or it has expired."
