"""Keeps the output, which is also the only record of what is done.

Each result is appended as one line, so a kill can at most tear the last. A result's id is a hash of its request, by
which a later run knows which lines are left.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from shardline.batch.source import stored
from shardline_core.errors import SetupError, quote
from shardline_core.storage.disk import writing
from shardline_core.storage.location import Location
from shardline_core.storage.pool import Pool
from shardline_core.storage.stores import open_writable
from shardline_router.protocols.batches.lines import ID_PREFIX, scratch_database

_OPENING = f'{{"id":"{ID_PREFIX}'.encode()
_ADVICE = "Name another output, or delete it to start again."


class _Body(Struct):
    model: str | None = None


class _Response(Struct):
    body: _Body


class _Written(Struct):
    id: str
    custom_id: str | int | None
    response: msgspec.Raw
    error: dict[str, object] | None


class Output:
    """Finds the results of earlier runs in an open file, and appends to it. A subclass says where that file lives."""

    def __init__(self, what: str, file: IO[bytes]) -> None:
        self.what, self._file = what, file
        self.models: set[str] = set()  # that gave the earlier results
        self._earlier = scratch_database()
        self._earlier.execute("CREATE TABLE results (id TEXT PRIMARY KEY, custom_id, start, size, failed, kept)")
        self._is_new = True

    def read_earlier(self) -> None:
        """Indexes the whole lines. Of two results for one request, the later holds."""
        self._file.seek(start := 0)
        for number, data in enumerate(self._file, 1):
            text, whole = data.strip(b"\0 \t\r\n").removeprefix(b"\xef\xbb\xbf"), data.endswith(b"\n")
            try:
                result = msgspec.json.decode(text, type=_Written)
                if not result.error:
                    self.models.add(msgspec.json.decode(result.response, type=_Response).body.model or "")
            except ValueError:
                is_torn = _OPENING.startswith(text[: len(_OPENING)]) or not (whole or self._is_new)
                if not is_torn:
                    raise SetupError(f"{self.what} exists, and its line {number} is no result. {_ADVICE}") from None
            else:
                row = result.id, str(result.custom_id), start, len(data), bool(result.error)
                if whole:
                    self._earlier.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, 0)", row)
                self._is_new = False
            start += len(data)

    def keep(self, result_id: str, errors_too: bool) -> bool:
        """Marks the earlier result of an input line as one to keep, and returns whether there is one."""
        query = "UPDATE results SET kept = 1 WHERE id = ? AND (? OR NOT failed)"
        return not self._is_new and bool(self._earlier.execute(query, (result_id, errors_too)).rowcount)

    def has(self, result_id: str) -> bool:
        query = "SELECT 1 FROM results WHERE id = ? AND kept"
        return not self._is_new and bool(self._earlier.execute(query, (result_id,)).fetchone())

    def drop_the_rest(self) -> int:
        """Drops torn lines, and errors that were not kept. Returns how many errors are left.

        An answer is never dropped. One that belongs to no line means that this is the output of another input.
        """
        if row := self._earlier.execute("SELECT custom_id FROM results WHERE NOT kept AND NOT failed").fetchone():
            raise SetupError(
                f"{self.what} has an answer for the custom_id {quote(row[0])}, whose request is not in the input or "
                "has changed. Remove that answer, name another output, or delete it to start again."
            )
        query = "SELECT total(size), coalesce(max(start + size), 0), total(failed) FROM results WHERE kept"
        size, end, errors = self._earlier.execute(query).fetchone()
        with writing(self.what):
            if size != end:
                with self._replacement() as new:
                    for start, size in self._earlier.execute(
                        "SELECT start, size FROM results WHERE kept ORDER BY start"
                    ):
                        new.write(os.pread(self._file.fileno(), size, start))
                    new.flush()
                    os.fsync(new)
                self._file.close()
                self._file = new
            elif end < self._file.seek(0, os.SEEK_END):
                self._file.truncate(end)
            self._file.seek(0, os.SEEK_END)
        return int(errors)

    def write(self, data: bytes) -> None:
        with writing(self.what):
            self._file.write(data)
            self._file.flush()

    def checkpoint(self) -> None:
        """Makes the results so far outlive this machine. It may run on another thread than `write`."""
        with writing(self.what):
            os.fsync(self._file.fileno())

    def finish(self) -> None:
        self.checkpoint()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a failed write has been reported
            self._file.close()

    @contextlib.contextmanager
    def _replacement(self) -> Iterator[IO[bytes]]:
        """Gives an empty file, which stays open and takes the place of the present one when the block ends."""
        yield tempfile.TemporaryFile()  # noqa: SIM115


class LocalOutput(Output):
    """Appends to the file itself, under a lock that keeps a second run out."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file. The output must be one, since a second run reads it.")
        self._path = path.resolve()
        with writing(str(path), "Name another output"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            super().__init__(str(path), self._locked(self._path, "a+b"))

    def _locked(self, path: Path, mode: str) -> IO[bytes]:
        try:
            fcntl.flock(file := path.open(mode), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise SetupError(f"Another run is writing {self._path}. Wait for it, or name another output.") from None
        return file

    @contextlib.contextmanager
    def _replacement(self) -> Iterator[IO[bytes]]:
        yield self._locked(draft := self._path.with_name(f".{self._path.name}.draft"), "w+b")
        shutil.copymode(self._path, draft)
        draft.replace(self._path)


class StoredOutput(Output):
    """Works on a local copy, since an object cannot be appended to.

    Each checkpoint uploads the new results as an object under OUT.parts/. The end uploads OUT whole, and deletes those.
    """

    def __init__(self, location: Location) -> None:
        folder, self._name = location.split()
        self._store = open_writable(folder)
        if not self._name:
            raise SetupError(f"{location.describe()} is a bucket. Name an object in it.")
        self._parts = open_writable(Location.parse(f"{location.describe()}.parts"))
        self._uploaded = self._written = self._last_part = 0
        super().__init__(location.describe(), tempfile.TemporaryFile())  # noqa: SIM115

    def read_earlier(self) -> None:
        whole = [(self._store, self._name)] * self._store.has(self._name)
        for store, name in [*whole, *((self._parts, name) for name in self._part_names())]:
            with stored(store, name)() as stream:
                shutil.copyfileobj(stream, self._file)
        self._file.flush()
        super().read_earlier()

    def drop_the_rest(self) -> int:
        errors = super().drop_the_rest()
        self._uploaded = self._written = self._file.tell()
        self._last_part = max([time.time_ns(), *(int(name[:20]) for name in self._part_names())])
        self._add_part(b"")  # so that a store which takes no writes is found before any work is spent
        return errors

    def write(self, data: bytes) -> None:
        super().write(data)
        self._written += len(data)

    def checkpoint(self) -> None:
        if (written := self._written) > self._uploaded:
            self._add_part(os.pread(self._file.fileno(), written - self._uploaded, self._uploaded))
            self._uploaded = written

    def finish(self) -> None:
        self.checkpoint()
        with Pool(4) as pool:
            with self._store.create(self._name, pool) as path:
                shutil.copyfile(f"/proc/self/fd/{self._file.fileno()}", path)
            for name in self._part_names():  # the oldest first, so that an error never outlasts its retry
                self._parts.delete(name)

    def close(self) -> None:
        super().close()
        self._store.close()
        self._parts.close()

    def _add_part(self, data: bytes) -> None:
        self._last_part += 1
        self._parts.write(f"{self._last_part:020d}.jsonl", data)

    def _part_names(self) -> list[str]:
        return sorted(name for name in self._parts.names() if name[:20].isdecimal() and name[20:] == ".jsonl")


def open_output(target: str) -> Output:
    if target == "-":
        raise SetupError("The output must be a file, since a second run reads it.")
    location = Location.parse(target)
    return LocalOutput(Path(location.base)) if location.is_local else StoredOutput(location)
